#include "remote/worker/worker_host.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "kernels/aten.h"
#include "node/host.h"
#include "tensor/device_name.h"

namespace plait::eager {
namespace {

Status FindGpus(const WorkerOptions& options, Worker::Identity& identity) {
  identity.gpus = options.accelerators;
  if (!identity.gpus.empty()) {
    if (identity.gpus.size() <= kMostDevices && std::ranges::count(identity.gpus, nullptr) == 0)
      return {};
    return Invalid("a worker takes at most {} accelerators, none of them null", kMostDevices);
  }
  if (options.gpus.value_or(0) < 0)
    return Invalid("gpus is {}, but must be 0 or more", *options.gpus);
  const Result<int> found = options.gpus == 0 ? Invalid("it was started with gpus=0") : CountGpus();
  identity.no_gpus = found.status().message();
  for (int index = 0; index < options.gpus.value_or(found.ok() ? *found : 0); ++index) {
    PLAIT_TRY(Accelerator * gpu, OpenGpu(index));
    identity.gpus.push_back(gpu);
    kernels::ExpectCuda();
  }
  return {};
}

Result<std::string> MakeDataDir(const std::string& given) {
  if (given.empty()) return given;
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::absolute(given, error);
  if (!error) std::filesystem::create_directories(folder, error);
  if (error) return Invalid("cannot make the data folder {}: {}", given, error.message());
  return folder.string();
}

}  // namespace

Result<std::unique_ptr<WorkerHost>> WorkerHost::Start(const std::string& job, int task,
                                                      const WorkerOptions& options,
                                                      const Settings& settings,
                                                      std::string_view host) {
  if (!IsJobName(job) || task < 0) {
    return Invalid(
        "a worker needs a job, of letters, digits, _, - and ., and a task from 0 on, not \"{}\" "
        "and {}",
        job, task);
  }
  if (options.devices < 1 || options.devices > kMostDevices) {
    return Invalid("devices is {}, but must be from 1 to {}", options.devices, kMostDevices);
  }
  PLAIT_TRY(auto registry, kernels::Registry::With(options.ops, options.plugins));
  Worker::Identity identity = {DeviceName{job, task}.ToString(),
                               HostName(),
                               HostId(),
                               getpid(),
                               options.devices,
                               options.memory_limit > 0 ? options.memory_limit : AvailableMemory()};
  PLAIT_RETURN_IF_ERROR(FindGpus(options, identity));
  PLAIT_TRY(identity.data_dir, MakeDataDir(options.data_dir));
  PLAIT_TRY(identity.tracer, Tracer::Open(settings.trace_folder, identity.task));
  PLAIT_TRY(const std::shared_ptr<Node> node, Node::OfThisProcess());
  PLAIT_TRY(std::unique_ptr<Reactor> made, Reactor::Create());
  Reactor& reactor = *made;
  auto worker_host = std::make_unique<WorkerHost>(node, std::move(made));
  Worker& worker = worker_host->worker_.emplace(reactor, node->platform(), worker_host->threads_,
                                                settings, std::move(identity), std::move(registry),
                                                [&reactor] { reactor.Wake(); });
  PLAIT_RETURN_IF_ERROR(worker.peer_pool().Listen(host));
  PLAIT_RETURN_IF_ERROR(worker_host->threads_.Start(static_cast<int>(worker.devices().size())));
  PLAIT_RETURN_IF_ERROR(reactor.Start("plait-worker", worker.peer_pool()));
  return worker_host;
}

WorkerHost::~WorkerHost() {
  if (worker_) {
    const Reactor::Turn turn(*reactor_);
    worker_->Stop();
  }
  threads_.Stop();
  reactor_->Stop();
  const Reactor::Turn turn(*reactor_);
}

}  // namespace plait::eager
