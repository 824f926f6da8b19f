#include "worker.h"

#include <fmt/format.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/fd.h"
#include "base/try.h"
#include "bootstrap/placement.h"
#include "node/environment.h"
#include "plait/init.h"
#include "remote/protocol/address.h"
#include "transport/interfaces.h"

namespace plait::cli {
namespace {

// A kernel cannot be interrupted, and nobody wants its result any more.
constexpr unsigned kSecondsForKernels = 2;

// Left to itself, glibc keeps freed tensors of up to 32 MiB, which doubles what a model's stage
// takes. Huge pages make it cheap to get them anew.
void TuneMemory() {
  setenv("THP_MEM_ALLOC_ENABLE", "1", 0);  // For PyTorch.
  if (IsSet("MALLOC_MMAP_THRESHOLD_") || IsSet("MALLOC_TRIM_THRESHOLD_")) return;
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  mallopt(M_TRIM_THRESHOLD, 32 << 20);
}

Result<ClusterSpec> ReadCluster(const WorkerCommand& command) {
  if (!command.cluster.empty()) return ClusterSpec::Read(command.cluster);
  if (!IsSet("TF_CONFIG")) return ClusterSpec();
  Result<ClusterSpec> parsed = ClusterSpec::Parse(Variable("TF_CONFIG"));
  return parsed.ok() ? parsed : parsed.status().WithContext("TF_CONFIG");
}

// Renamed into place, so that a client which waits for the file never reads a part of it.
Status Save(const std::string& path, const std::string& text) {
  const std::string unfinished = fmt::format("{}.{}", path, getpid());
  if (!(std::ofstream(unfinished) << text << '\n'
                                  << std::flush) ||
      std::rename(unfinished.c_str(), path.c_str()) != 0) {
    return SystemError("cannot write " + path);
  }
  return {};
}

// The workers of a launcher tell each other their addresses, and the first one gives them out.
Status Introduce(const Group& peers, const WorkerCommand& command, const std::string& job,
                 const std::string& address) {
  using Text = std::array<char, 256>;
  std::array<Text, 1> own = {};
  address.copy(own[0].data(), sizeof(Text) - 1);
  std::vector<Text> all(peers.size());
  PLAIT_RETURN_IF_ERROR(peers.AllGather(Tensor::Of(own), Tensor::Of(all)));
  if (peers.rank() != 0) return {};
  nlohmann::json cluster;
  for (const Text& text : all) cluster[job].push_back(text.data());
  fmt::print("the cluster is {}\n", cluster.dump());
  return command.save_cluster.empty() ? Status() : Save(command.save_cluster, cluster.dump());
}

Result<Server> Start(const WorkerCommand& command, const std::function<bool()>& stopped) {
  PLAIT_TRY(const ClusterSpec spec, ReadCluster(command));
  ServerOptions options = command.server;
  if (!command.job.empty() || !spec.own_job.empty()) {
    options.job = command.job.empty() ? spec.own_job : command.job;
  }
  Placement placement = {.rank = command.task >= 0 ? command.task : spec.own_task};
  if (placement.rank < 0 && !spec.jobs.empty()) {
    PLAIT_TRY(placement.rank, Placement::RankFromEnvironment());
  } else if (placement.rank < 0) {
    PLAIT_TRY(placement, Placement::FromEnvironment());
  }
  options.task = placement.rank;
  std::optional<Group> peers;
  if (!spec.jobs.empty()) {
    if (!command.save_cluster.empty())
      return Invalid("there is a cluster already, and none to save");
    PLAIT_TRY(options.listen, spec.AddressOf(options.job, options.task));
    options.outward_host = eager::Address::Parse(options.listen)->host;
  } else if (placement.launched || !command.save_cluster.empty()) {
    if (!placement.launched && options.task != 0)
      return Invalid("--save-cluster does not go with --task");
    PLAIT_TRY(peers, Init({.name = "workers", .interrupted = stopped}));
    options.listen = eager::Address{peers->host()}.ToString();
    if (!IsLoopback(peers->host())) options.outward_host = peers->host();
  }
  if (!command.listen.empty()) options.listen = command.listen;
  PLAIT_TRY(Server server, Server::Start(options));
  if (command.ready_fd >= 0) return server;
  fmt::print("/job:{}/task:{} (pid {}) listens at {}\n", options.job, options.task, getpid(),
             server.address());
  if (peers) {
    eager::Address address = *eager::Address::Parse(server.address());
    address.host = server.outward_host();
    PLAIT_RETURN_IF_ERROR(Introduce(*peers, command, options.job, address.ToString()));
  }
  std::fflush(stdout);
  return server;
}

}  // namespace

Status RunWorker(const WorkerCommand& command) {
  // PyTorch's threads would spin for milliseconds after each op, on cores that the next stage
  // needs.
  if (std::getenv("OMP_WAIT_POLICY") == nullptr) setenv("GOMP_SPINCOUNT", "10000", 0);
  if (command.parent != 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != command.parent) return {Code::kPeerFailed, "its parent has gone"};
  }
  TuneMemory();
  sigset_t stops;
  sigemptyset(&stops);
  for (const int number : {SIGTERM, SIGINT}) sigaddset(&stops, number);
  pthread_sigmask(SIG_BLOCK, &stops, nullptr);
  std::signal(SIGPIPE, SIG_IGN);

  const Result<Server> server = Start(command, [] {
    sigset_t pending;
    sigpending(&pending);
    return sigismember(&pending, SIGTERM) == 1 || sigismember(&pending, SIGINT) == 1;
  });
  if (command.ready_fd >= 0) {
    const char sign = server.ok()                                          ? '+'
                      : server.status().code() == Code::kResourceExhausted ? '!'
                                                                           : '-';
    const std::string news =
        fmt::format("{}{}", sign, server.ok() ? server->address() : server.status().message());
    const bool told = write(command.ready_fd, news.data(), news.size()) >= 0;
    close(command.ready_fd);
    if (!told || !server.ok()) std::_Exit(1);
  }
  PLAIT_RETURN_IF_ERROR(server.status());
  int number = 0;
  sigwait(&stops, &number);
  std::signal(SIGALRM, [](int /*number*/) { std::_Exit(0); });
  alarm(kSecondsForKernels);
  return {};
}

}  // namespace plait::cli
