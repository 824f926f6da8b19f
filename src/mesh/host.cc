#include "mesh/host.h"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

namespace plait {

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

Result<std::string> ListenOnFreePort(
    std::string_view host, const Settings& settings,
    const std::function<Result<std::string>(std::string_view)>& listen) {
  for (int port = settings.first_port;; ++port) {
    Result<std::string> address = listen(fmt::format("tcp:{}:{}", host, port));
    if (address.ok() || port == 0) return address;
    if (port == settings.last_port) {
      return Status(Code::kResourceExhausted,
                    fmt::format("no port of PLAIT_PORTS ({}-{}) is free: {}", settings.first_port,
                                settings.last_port, address.status().message()));
    }
  }
}

}  // namespace plait
