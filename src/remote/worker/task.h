// What a worker keeps for a client: its handles, and the items that have not ended.
#pragma once

#include "remote/protocol/messages.h"

namespace plait::eager {

struct Task;
using TaskPtr = std::shared_ptr<Task>;

// Lets the users of a variable take turns in the order of the stream: readers together, and a
// writer alone.
class Turns {
 public:
  // Returns whether the turn has come at once.
  bool Claim(const TaskPtr& task, bool writes);
  // Ends a turn, or gives up waiting for one. `grant` gets each task whose turn it now is.
  void Leave(std::uint64_t id, const std::function<void(const TaskPtr&)>& grant);

 private:
  bool Free(bool writes) const { return holders_ == 0 || (!writes && !written_); }

  std::map<std::uint64_t, std::pair<TaskPtr, bool>> waiting_;  // By id.
  int holders_ = 0;
  bool written_ = false;
};

// One output of an item. A task that uses it holds it, and so is safe from a release.
struct Slot {
  void Release() {
    released = true;
    pin.reset();
  }

  bool released = false;
  bool settled = false;
  bool is_function = false;
  int device = 0;
  Status poison;
  Value value;
  std::optional<Value::Pin> pin;  // While the client has a handle to it.
  std::shared_ptr<const dataflow::Program> program;
  std::map<std::uint64_t, TaskPtr> waiters;  // By id.
  Turns turns;
  std::uint64_t last_claimed_by = 0;
};
using SlotPtr = std::shared_ptr<Slot>;

struct Task {
  static constexpr std::size_t kAnswered = ~std::size_t{0};

  // Drops all that it holds, some of which holds it.
  void Empty();

  Item item;
  const kernels::Op* op = nullptr;
  std::vector<SlotPtr> inputs;  // Null for a constant.
  std::vector<SlotPtr> outputs;
  std::vector<SlotPtr> claims;
  std::size_t bytes = 0;     // Of its constants.
  std::uint64_t ticket = 0;  // Its place in line for a device.
  std::uint64_t span = 0;    // In the trace, if there is one.
  int blockers = 0;
  std::size_t entry = kAnswered;  // Its place in the reply, while that is being made.
  std::shared_ptr<rendezvous::Table> table;
  // Set while something runs for it that must end before the task can.
  std::function<void(const Status&)> abort;
  bool finished = false;
};

}  // namespace plait::eager
