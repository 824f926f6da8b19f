// A cluster whose workers are threads of the client's process.

#include "base/mutex.h"
#include "remote/client/driver.h"
#include "remote/in_process/pipe.h"
#include "remote/worker/worker_host.h"

namespace plait {
namespace eager {
namespace {

class ThreadFleet final : public Fleet {
 public:
  ThreadFleet(Reactor& reactor, Settings settings, WorkerOptions options)
      : reactor_(reactor), settings_(std::move(settings)), options_(std::move(options)) {}

  Result<std::vector<std::string>> Spawn(const std::vector<std::pair<std::string, int>>& tasks,
                                         const std::function<bool()>& /*never blocks*/) override {
    std::vector<std::string> addresses;
    for (const auto& [job, task] : tasks) {
      const char* host = settings_.transport >= Transport::kTcp ? "127.0.0.1" : "";
      PLAIT_TRY(auto worker_host, WorkerHost::Start(job, task, options_, settings_, host));
      const MutexLock lock(mutex_);
      worker_hosts_[addresses.emplace_back(fmt::format("thread {}", worker_hosts_.size()))] =
          std::move(worker_host);
    }
    return addresses;
  }

  std::unique_ptr<Stream> Dial(const std::string& address, Stream::Events& events) override {
    const MutexLock lock(mutex_);
    const auto known = worker_hosts_.find(address);
    if (known == worker_hosts_.end()) {
      return MakeBrokenPipe(reactor_, events,
                            Invalid("a cluster in one process cannot join other workers"));
    }
    WorkerHost& worker_host = *known->second;
    return MakePipe(
        worker_host.worker(), events,
        {[&worker_host](kernels::Task task) { worker_host.reactor().Post(std::move(task)); },
         [this](kernels::Task task) { reactor_.Post(std::move(task)); }});
  }

  void Stop() override {
    MutexLock lock(mutex_);
    const auto worker_hosts = std::exchange(worker_hosts_, {});
    lock.unlock();
  }

 private:
  Reactor& reactor_;
  const Settings settings_;
  const WorkerOptions options_;
  Mutex mutex_;
  std::map<std::string, std::unique_ptr<WorkerHost>> worker_hosts_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace
}  // namespace eager

Result<Cluster> Cluster::InProcess(const std::map<std::string, int>& jobs,
                                   const WorkerOptions& workers, const ClusterOptions& options) {
  const auto make = [&](Reactor& reactor,
                        const Settings& settings) -> Result<std::unique_ptr<eager::Fleet>> {
    return {std::make_unique<eager::ThreadFleet>(reactor, settings, workers)};
  };
  PLAIT_TRY(const auto driver, eager::Driver::Create(options, true, make));
  Cluster cluster(driver);
  PLAIT_RETURN_IF_ERROR(driver->Populate(jobs));
  return cluster;
}

}  // namespace plait
