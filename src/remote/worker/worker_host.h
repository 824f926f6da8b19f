// A worker in a real process: its reactor, its devices' threads and its listeners.
#pragma once

#include "remote/worker/worker.h"
#include "transport/system_network.h"

namespace plait::eager {

class WorkerHost {
 public:
  // Its links listen with TCP on `host`, if there is one.
  static Result<std::unique_ptr<WorkerHost>> Start(const std::string& job, int task,
                                                   const WorkerOptions& options,
                                                   const Settings& settings, std::string_view host);
  explicit WorkerHost(std::unique_ptr<Reactor> reactor)
      : reactor_(std::move(reactor)), network_(reactor_->loop()), threads_(*reactor_) {}
  // Ends all contexts, and waits for the kernels that are running.
  ~WorkerHost();

  Reactor& reactor() { return *reactor_; }
  // Only in a turn.
  Worker& worker() { return *worker_; }

 private:
  const std::unique_ptr<Reactor> reactor_;
  SystemNetwork network_;
  kernels::DeviceThreads threads_;
  std::optional<Worker> worker_;
};

}  // namespace plait::eager
