#include "bootstrap/launcher_report.h"

#include <sys/socket.h>

#include <cstdlib>
#include <sstream>

#include "base/fd.h"
#include "transport/socket_address.h"

namespace plait {
namespace {

void TellLauncher(const std::string& news) {
  const char* variable = std::getenv(kReportVariable);
  if (variable == nullptr) return;
  std::string name;
  std::string rank;
  std::istringstream(variable) >> name >> rank;
  rank += news;
  const Result<SocketAddress> launcher = SocketAddress::Parse("unix:" + name);
  const Result<Fd> fd = Fd::Open("cannot create a socket",
                                 [] { return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
  if (!launcher.ok() || !fd.ok()) return;
  sendto(fd->get(), rank.data(), rank.size(), news.empty() ? MSG_DONTWAIT : 0, launcher->raw(),
         launcher->size);
}

}  // namespace

void ReportFailureOfAnotherRank() {
  static std::atomic<bool> reported{false};  // Publishes nothing.
  if (!reported.exchange(true, std::memory_order_relaxed)) TellLauncher("");
}

void ReportAdmission() { TellLauncher({kAdmittedMark}); }

void ReportDropped(int pid) { TellLauncher(kDroppedMark + std::to_string(pid)); }

}  // namespace plait
