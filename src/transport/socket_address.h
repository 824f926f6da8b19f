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
  int port() const;
  bool loopback() const;
  int family() const { return storage.ss_family; }
  sockaddr* raw() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage = {};
  socklen_t size = sizeof storage;
};

// With an IPv6 address in brackets.
std::string TcpAddress(std::string_view host, int port);

}  // namespace plait
