// A worker in a real process: its reactor and its devices' threads, beside the process's node.
#pragma once

#include "remote/worker/worker.h"

namespace plait::eager {

class WorkerHost {
 public:
  // Its links listen with TCP on `host`, if there is one.
  static Result<std::unique_ptr<WorkerHost>> Start(const std::string& job, int task,
                                                   const WorkerOptions& options,
                                                   const Settings& settings, std::string_view host);
  WorkerHost(std::shared_ptr<Node> node, std::unique_ptr<Reactor> reactor)
      : node_(std::move(node)), reactor_(std::move(reactor)), threads_(*reactor_) {}
  // Ends all contexts, and waits for the kernels that are running.
  ~WorkerHost();

  Node& node() { return *node_; }
  Reactor& reactor() { return *reactor_; }
  // Only in a turn.
  Worker& worker() { return *worker_; }

 private:
  const std::shared_ptr<Node> node_;
  const std::unique_ptr<Reactor> reactor_;
  kernels::DeviceThreads threads_;
  std::optional<Worker> worker_;
};

}  // namespace plait::eager
