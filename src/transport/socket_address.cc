#include "transport/socket_address.h"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "base/fd.h"
#include "base/wording.h"

namespace plait {
namespace {

constexpr std::size_t kNameOffset = offsetof(sockaddr_un, sun_path) + 1;

struct Interface {
  std::string name;
  SocketAddress address;
};

// Those that are up, IPv4 first. Link-local addresses mean nothing to another host.
std::vector<Interface> Interfaces() {
  std::vector<Interface> found;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* it = list; it != nullptr; it = it->ifa_next) {
      if (it->ifa_addr == nullptr || it->ifa_addr->sa_family != family) continue;
      if ((it->ifa_flags & IFF_UP) == 0) continue;
      SocketAddress address;
      address.size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
      std::memcpy(&address.storage, it->ifa_addr, address.size);
      if (!address.host().starts_with("fe80:")) found.push_back({it->ifa_name, address});
    }
  }
  freeifaddrs(list);
  return found;
}

Result<std::string> HostOfInterface(std::string_view name) {
  const std::vector<Interface> interfaces = Interfaces();
  std::vector<std::string_view> names;
  for (const Interface& interface : interfaces) {
    if (interface.name == name) return interface.address.host();
    if (std::ranges::count(names, interface.name) == 0) names.emplace_back(interface.name);
  }
  return NotOneOf("PLAIT_IFNAME", name, names);
}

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
  const std::string host(address.substr(4, colon - 4));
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
  char port[NI_MAXSERV] = {};
  getnameinfo(raw(), size, nullptr, 0, port, sizeof port, NI_NUMERICSERV);
  return fmt::format("tcp:{}:{}", host(), port);
}

bool SocketAddress::loopback() const {
  const std::string text = host();
  return text.starts_with("127.") || text == "::1";
}

Result<std::string> OutwardHost(std::string_view interface, std::string_view peer_host) {
  if (!interface.empty()) return HostOfInterface(interface);
  // Connecting a datagram socket sends nothing, and makes the system choose the route.
  const Result<SocketAddress> peer = SocketAddress::Parse(fmt::format("tcp:{}:9", peer_host));
  if (!peer_host.empty() && peer.ok() && !peer->loopback()) {
    const Result<Fd> probe = Fd::Open("cannot create a socket", [&] {
      return socket(peer->family(), SOCK_DGRAM | SOCK_CLOEXEC, 0);
    });
    if (!probe.ok()) return probe.status();
    SocketAddress own;
    if (connect(probe->get(), peer->raw(), peer->size) == 0 &&
        getsockname(probe->get(), own.raw(), &own.size) == 0) {
      return own.host();
    }
  }
  for (const Interface& candidate : Interfaces()) {
    if (!candidate.address.loopback()) return candidate.address.host();
  }
  return Status(Code::kUnavailable,
                "the job spans hosts, but this one has no network interface other than loopback");
}

Status CheckInterface(std::string_view interface) { return HostOfInterface(interface).status(); }

}  // namespace plait
