#include "eager/station.h"

#include <unistd.h>

#include "mesh/host.h"
#include "tensor/device_name.h"

namespace plait::eager {

Result<std::unique_ptr<Station>> Station::Start(const std::string& job, int task,
                                                const WorkerOptions& options,
                                                const Settings& settings, std::string_view host) {
  if (!IsJobName(job) || task < 0) {
    return Invalid("a worker needs a job, of letters, digits, _, - and ., and a task from 0 on");
  }
  if (options.devices < 1 || options.devices > kMostDevices) {
    return Invalid("devices is {}, but must be from 1 to {}", options.devices, kMostDevices);
  }
  PLAIT_TRY(auto registry, kernels::Registry::With(options.ops, options.plugins));
  PLAIT_TRY(std::unique_ptr<Reactor> made, Reactor::Create());
  Reactor& reactor = *made;
  auto station = std::make_unique<Station>(std::move(made));
  Worker& worker = station->worker_.emplace(
      Platform{reactor, station->network_, SystemRandom()}, station->threads_, settings,
      Worker::Identity{DeviceName{job, task}.ToString(), HostName(), HostId(), getpid(),
                       options.devices,
                       options.memory_limit > 0 ? options.memory_limit : AvailableMemory()},
      std::move(registry), [&reactor] { reactor.Wake(); });
  PLAIT_RETURN_IF_ERROR(worker.courier().Listen(host));
  PLAIT_RETURN_IF_ERROR(station->threads_.Start(options.devices));
  PLAIT_RETURN_IF_ERROR(reactor.Start("plait-worker", worker.courier()));
  return station;
}

Station::~Station() {
  if (worker_) {
    const Reactor::Turn turn(*reactor_);
    worker_->Stop();
  }
  threads_.Stop();
  reactor_->Stop();
  const Reactor::Turn turn(*reactor_);
}

}  // namespace plait::eager
