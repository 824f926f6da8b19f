#include "worker.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "base/try.h"
#include "base/wording.h"
#include "eager/address.h"

namespace plait::cli {
namespace {

// A kernel cannot be interrupted, and nobody wants its result any more.
constexpr unsigned kSecondsForKernels = 2;

Result<ServerOptions> Resolve(const WorkerCommand& command) {
  ClusterSpec spec;
  const char* inherited = std::getenv("TF_CONFIG");
  if (!command.cluster.empty()) {
    PLAIT_TRY(spec, ClusterSpec::Read(command.cluster));
  } else if (inherited != nullptr && *inherited != '\0') {
    Result<ClusterSpec> parsed = ClusterSpec::Parse(inherited);
    if (!parsed.ok()) return parsed.status().WithContext("TF_CONFIG");
    spec = *std::move(parsed);
  }
  ServerOptions options = command.server;
  if (!command.job.empty() || !spec.own_job.empty()) {
    options.job = command.job.empty() ? spec.own_job : command.job;
  }
  options.task = command.task >= 0 ? command.task : std::max(spec.own_task, 0);
  if (!spec.jobs.empty()) {
    PLAIT_TRY(options.listen, spec.AddressOf(options.job, options.task));
    options.outward_host = eager::Address::Parse(options.listen)->host;
  }
  if (!command.listen.empty()) options.listen = command.listen;
  return options;
}

}  // namespace

Status RunWorker(const WorkerCommand& command) {
  if (command.parent != 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != command.parent) return {Code::kPeerFailed, "its parent has gone"};
  }
  sigset_t stops;
  sigemptyset(&stops);
  for (const int number : {SIGTERM, SIGINT}) sigaddset(&stops, number);
  pthread_sigmask(SIG_BLOCK, &stops, nullptr);
  std::signal(SIGPIPE, SIG_IGN);

  const Result<ServerOptions> options = Resolve(command);
  const Result<Server> server = options.ok() ? Server::Start(*options) : options.status();
  if (command.ready_fd >= 0) {
    const std::string news =
        server.ok() ? "+" + server->address() : fmt::format("-{}", server.status().message());
    const bool told = write(command.ready_fd, news.data(), news.size()) >= 0;
    close(command.ready_fd);
    if (!told || !server.ok()) std::_Exit(1);
  } else {
    PLAIT_RETURN_IF_ERROR(server.status());
    fmt::print("/job:{}/task:{} (pid {}) listens at {}\n", options->job, options->task, getpid(),
               server->address());
    std::fflush(stdout);
  }
  int number = 0;
  sigwait(&stops, &number);
  std::signal(SIGALRM, [](int /*number*/) { std::_Exit(0); });
  alarm(kSecondsForKernels);
  return {};
}

}  // namespace plait::cli
