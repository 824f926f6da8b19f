// A process's presence on the network. All its jobs, clients and workers listen, dial and open
// their links on this one thread, which also keeps the ranks' heartbeats. Each has its own secret,
// and so its own links.
#pragma once

#include <memory>

#include "base/random.h"
#include "transport/system_network.h"

namespace plait {

// A node as its users see it, so that a simulator can run many.
struct Platform {
  Scheduler& scheduler;
  Network& network;
  Random& random;
};

// Thread-safe.
class Node {
 public:
  // It ends with its last holder, which must not be one of its own tasks. A forked child gets a new
  // one.
  static Result<std::shared_ptr<Node>> OfThisProcess();

  Platform platform() { return {*loop_, network_, SystemRandom()}; }
  // For what has no task or timer yet.
  template <typename T, typename... Arguments>
  Resident<T> Make(Arguments&&... arguments) {
    return {new T(std::forward<Arguments>(arguments)...), {loop_.get()}};
  }

 private:
  explicit Node(std::unique_ptr<EventLoop> loop) : loop_(std::move(loop)), network_(*loop_) {}

  const std::unique_ptr<EventLoop> loop_;
  SystemNetwork network_;
};

}  // namespace plait
