#include "node/host.h"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "base/fd.h"
#include "base/hash.h"
#include "base/try.h"
#include "transport/socket_address.h"

namespace plait {

namespace {

// Keeps Plait's other processes off the port, for a listener that cannot take it in one step.
Result<Fd> Claim(int port) {
  PLAIT_TRY(const SocketAddress name,
            SocketAddress::Parse(fmt::format("unix:plait-port-{}", port)));
  PLAIT_TRY(Fd fd, Fd::Open("cannot create a socket",
                            [] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }));
  if (bind(fd.get(), name.raw(), name.size) != 0)
    return SystemError("another process is taking it");
  return fd;
}

}  // namespace

std::string HostName() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

std::string HostId() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network = {};
  stat("/proc/self/ns/net", &network);
  return fmt::format("{}/{}/{}", boot.empty() ? HostName() : boot, network.st_ino, geteuid());
}

bool ListensHere(const std::string& unix_address) {
  const Result<SocketAddress> name = SocketAddress::Parse(unix_address);
  const Result<Fd> fd = Fd::Open("cannot create a socket", [] {
    return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  });
  return name.ok() && fd.ok() &&
         (connect(fd->get(), name->raw(), name->size) == 0 || errno == EAGAIN);
}

std::uint64_t HashOfAddresses() {
  Hash hash;
  for (const Interface& it : Interfaces()) hash.AddAll(it.host);
  return hash.value();
}

std::string HostIdWith(const std::string& host_id, std::uint64_t hash_of_addresses) {
  return fmt::format("{}/{:x}", host_id.substr(host_id.find(':') + 1), hash_of_addresses);
}

std::string NumericHost(const std::string& host) {
  const Result<SocketAddress> address = SocketAddress::Parse(TcpAddress(host, 0));
  return !host.empty() && address.ok() ? address->host() : "";
}

Result<std::string> ListenOnFreePort(
    std::string_view host, const Settings& settings,
    const std::function<Result<std::string>(std::string_view)>& listen) {
  for (int port = settings.first_port;; ++port) {
    const Result<Fd> claim = port == 0 ? Fd() : Claim(port);
    Result<std::string> address = claim.ok() ? listen(TcpAddress(host, port)) : claim.status();
    if (address.ok() || port == 0) return address;
    if (port == settings.last_port) {
      return Status(Code::kResourceExhausted,
                    fmt::format("no port of PLAIT_PORTS ({}-{}) is free: {}", settings.first_port,
                                settings.last_port, address.status().message()));
    }
  }
}

}  // namespace plait
