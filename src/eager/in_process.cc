// A cluster whose workers are threads of the client's process.

#include "eager/driver.h"
#include "eager/pipe.h"
#include "eager/station.h"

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
      PLAIT_TRY(auto station, Station::Start(job, task, options_, settings_, host));
      const std::lock_guard lock(mutex_);
      stations_[addresses.emplace_back(fmt::format("thread {}", stations_.size()))] =
          std::move(station);
    }
    return addresses;
  }

  std::unique_ptr<Stream> Dial(const std::string& address, Stream::Events& events) override {
    const std::lock_guard lock(mutex_);
    const auto known = stations_.find(address);
    if (known == stations_.end()) {
      return MakeBrokenPipe(reactor_, events,
                            Invalid("a cluster in one process cannot join other workers"));
    }
    Station& station = *known->second;
    return MakePipe(station.worker(), events,
                    {[&station](kernels::Task task) { station.reactor().Post(std::move(task)); },
                     [this](kernels::Task task) { reactor_.Post(std::move(task)); }});
  }

  void Stop() override {
    std::unique_lock lock(mutex_);
    const auto stations = std::exchange(stations_, {});
    lock.unlock();
  }

 private:
  Reactor& reactor_;
  const Settings settings_;
  const WorkerOptions options_;
  std::mutex mutex_;  // Guards stations_.
  std::map<std::string, std::unique_ptr<Station>> stations_;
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
