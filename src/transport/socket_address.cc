#include "transport/socket_address.h"

#include <fmt/core.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <cstring>

#include "transport/interfaces.h"

namespace plait {
namespace {

constexpr std::size_t kNameOffset = offsetof(sockaddr_un, sun_path) + 1;

}  // namespace

Result<SocketAddress> SocketAddress::Parse(std::string_view address) {
  SocketAddress parsed;
  if (address.starts_with("unix:") && address.size() < sizeof(sockaddr_un::sun_path)) {
    const std::string_view name = address.substr(5);
    parsed.storage.ss_family = AF_UNIX;
    std::memcpy(reinterpret_cast<char*>(&parsed.storage) + kNameOffset, name.data(), name.size());
    parsed.size = static_cast<socklen_t>(kNameOffset + name.size());
    return parsed;
  }
  const std::size_t colon = address.rfind(':');
  if (!address.starts_with("tcp:") || colon < 4) {
    return Status(Code::kInvalidArgument, fmt::format("\"{}\" is not an address", address));
  }
  std::string host(address.substr(4, colon - 4));
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const std::string port(address.substr(colon + 1));
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &list); error != 0) {
    return Status(Code::kUnavailable,
                  fmt::format("cannot resolve the host \"{}\": {}", host, gai_strerror(error)));
  }
  const addrinfo* chosen = list;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = list;
  std::memcpy(&parsed.storage, chosen->ai_addr, chosen->ai_addrlen);
  parsed.size = chosen->ai_addrlen;
  freeaddrinfo(list);
  return parsed;
}

std::string SocketAddress::host() const {
  char host[NI_MAXHOST] = {};
  getnameinfo(raw(), size, host, sizeof host, nullptr, 0, NI_NUMERICHOST);
  return host;
}

std::string SocketAddress::ToString() const {
  if (family() == AF_UNIX) {
    const std::size_t length = size > kNameOffset ? size - kNameOffset : 0;
    return "unix:" + std::string(reinterpret_cast<const char*>(&storage) + kNameOffset, length);
  }
  return TcpAddress(host(), port());
}

// It is in the same place in both families.
int SocketAddress::port() const {
  return ntohs(reinterpret_cast<const sockaddr_in*>(&storage)->sin_port);
}

bool SocketAddress::loopback() const { return IsLoopback(host()); }

std::string TcpAddress(std::string_view host, int port) {
  const bool bracketed = host.find(':') != std::string_view::npos;
  return fmt::format("tcp:{}{}{}:{}", bracketed ? "[" : "", host, bracketed ? "]" : "", port);
}

}  // namespace plait
