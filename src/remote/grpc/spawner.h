// Starts worker processes, and sees that they end.
//
// Each asks the kernel to kill it when its parent dies. That means the *thread* that started it, so
// all are started by one that lasts as long as the cluster.
#pragma once

#include <map>

#include "base/event_loop.h"
#include "base/mutex.h"
#include "plait/cluster.h"

namespace plait::rpc {

// Thread-safe.
class Spawner {
 public:
  static Result<std::unique_ptr<Spawner>> Create(const WorkerOptions& options,
                                                 const std::string& token);

  // Waits until each listens, and gives their addresses.
  Result<std::vector<std::string>> Spawn(const std::vector<std::pair<std::string, int>>& tasks,
                                         const std::function<bool()>& interrupted);
  // With SIGTERM, and then SIGKILL. It returns when all have gone.
  void Stop();

 private:
  // Gives the pipe on which the worker says its address, or what keeps it from starting.
  Result<Fd> Launch(const std::string& job, int task);
  bool Reap(int pid, bool block);

  std::vector<std::string> command_;
  std::vector<std::string> environment_;
  Mutex mutex_;  // Held while the loop is given work.
  std::unique_ptr<EventLoop> loop_;
  std::map<int, Fd> children_;  // The loop's own: by pid, what is readable once it has exited.
};

}  // namespace plait::rpc
