// Between address strings and the system's own form.
#pragma once

#include <sys/socket.h>

#include <string>
#include <string_view>

#include "plait/status.h"

namespace plait {

struct SocketAddress {
  // "unix:NAME" or "tcp:HOST:PORT". A host name is looked up, which may block; IPv4 is preferred.
  static Result<SocketAddress> Parse(std::string_view address);

  std::string ToString() const;
  std::string host() const;  // Numeric.
  bool loopback() const;
  int family() const { return storage.ss_family; }
  sockaddr* raw() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage = {};
  socklen_t size = sizeof storage;
};

// The numeric address at which other hosts can reach this one. It is that of `interface` if one is
// given, else the one that leads to `peer_host`, else that of the first interface that is up.
Result<std::string> OutwardHost(std::string_view interface, std::string_view peer_host);

// Fails, listing the interfaces, unless `interface` is one with an address.
Status CheckInterface(std::string_view interface);

}  // namespace plait
