#include "transport/interfaces.h"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstring>

#include "base/fd.h"
#include "base/try.h"
#include "base/wording.h"
#include "transport/socket_address.h"

namespace plait {
namespace {

bool IsIpv6(std::string_view host) { return host.find(':') != std::string_view::npos; }

// Empty if there is no route. Connecting a datagram socket sends nothing.
Result<std::string> SourceToward(std::string_view host) {
  const Result<SocketAddress> peer = SocketAddress::Parse(TcpAddress(host, 9));
  if (host.empty() || !peer.ok() || peer->loopback()) return std::string();
  PLAIT_TRY(const Fd probe, Fd::Open("cannot create a socket", [&] {
              return socket(peer->family(), SOCK_DGRAM | SOCK_CLOEXEC, 0);
            }));
  SocketAddress own;
  const bool routed = connect(probe.get(), peer->raw(), peer->size) == 0 &&
                      getsockname(probe.get(), own.raw(), &own.size) == 0;
  return routed ? own.host() : "";
}

}  // namespace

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
      if (!address.host().starts_with("fe80:")) found.push_back({it->ifa_name, address.host()});
    }
  }
  freeifaddrs(list);
  return found;
}

Result<std::vector<Interface>> SelectInterfaces(std::string_view variable, std::string_view list,
                                                const std::vector<Interface>& all) {
  std::vector<Interface> chosen;
  bool excluding = false;
  for (bool first = true; const std::string& word : Split(list, ',')) {
    std::string_view entry = Trim(word);
    if (entry.starts_with('^')) {
      entry.remove_prefix(1);
      excluding = true;
      if (first) chosen = all;
    }
    first = false;
    const bool exact = std::ranges::count(all, entry, &Interface::name) > 0;
    const auto matches = [&](const Interface& it) {
      return exact ? it.name == entry : !entry.empty() && it.name.starts_with(entry);
    };
    if (excluding) {
      std::erase_if(chosen, matches);
    } else {
      std::ranges::copy_if(all, std::back_inserter(chosen), matches);
    }
  }
  if (!chosen.empty()) return chosen;
  std::vector<std::string> listed;
  listed.reserve(all.size());
  for (const Interface& it : all) listed.push_back(fmt::format("{} ({})", it.name, it.host));
  return Invalid("{} is \"{}\", which leaves none of the interfaces that are up: {}", variable,
                 list, fmt::join(listed, ", "));
}

bool IsLoopback(std::string_view numeric_host) {
  return numeric_host.starts_with("127.") || numeric_host.starts_with("::ffff:127.") ||
         numeric_host == "::1";
}

bool IsOwnHost(std::string_view numeric_host) {
  return IsLoopback(numeric_host) ||
         std::ranges::count(Interfaces(), numeric_host, &Interface::host) > 0;
}

Result<std::string> OutwardHost(const std::vector<Interface>& allowed, std::string_view toward) {
  PLAIT_TRY(std::string routed, SourceToward(toward));
  if (!routed.empty() &&
      (allowed.empty() || std::ranges::count(allowed, routed, &Interface::host) > 0)) {
    return routed;
  }
  std::vector<Interface> usable = allowed.empty() ? Interfaces() : allowed;
  std::erase_if(usable, [](const Interface& it) { return IsLoopback(it.host); });
  if (usable.empty()) {
    return Status(
        Code::kUnavailable,
        allowed.empty()
            ? "the job spans hosts, but this one has no network interface other than loopback"
            : "the job spans hosts, but PLAIT_IFNAME or GLOO_SOCKET_IFNAME allows only loopback");
  }
  const auto alike = std::ranges::find_if(usable, [&](const Interface& it) {
    return it.name == usable[0].name && IsIpv6(it.host) == IsIpv6(routed);
  });
  return (alike != usable.end() ? *alike : usable[0]).host;
}

}  // namespace plait
