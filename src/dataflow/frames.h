// Which nodes of a step are ready, and with which inputs: the rules for dead values, frames and
// iterations, with no kernels and no transfers.
#pragma once

#include <list>

#include "base/fifo.h"
#include "dataflow/program.h"

namespace plait::dataflow {

struct Frame;

struct Iteration {
  Frame* frame = nullptr;
  std::uint64_t number = 0;
  std::size_t busy = 0;  // Nodes that are ready or running, and loops inside it.
  std::vector<Count> counts;
  std::vector<Value> slots;
  std::map<const FrameLayout*, Frame*> loops;
};

// One run of a loop, or a partition's root.
struct Frame {
  using Held = std::vector<std::pair<const Item*, Value>>;

  const Program::Part* part;
  const FrameLayout* layout;
  std::uint64_t id = 0;  // The same on every device. 0 for a root.
  Iteration* parent = nullptr;
  int enters_left = 0;
  Fifo<std::unique_ptr<Iteration>> iterations;  // Those that have not retired, oldest first.
  std::uint64_t begun = 0;
  std::vector<std::unique_ptr<Iteration>> spare;
  Held invariants;
  Held parked;  // For an iteration that has not begun, which it will if one of them is live.
  bool continues = false;
  std::vector<bool> exited;  // By the index of the item.
  std::list<Frame>::iterator self;
};

// A node whose inputs are in its iteration's slots.
struct Ready {
  std::span<Value> inputs() const {
    return {iteration->slots.data() + item->first_slot, item->inputs};
  }
  bool dead() const { return iteration->counts[item->index].dead != 0; }

  const Item* item = nullptr;
  Iteration* iteration = nullptr;
};

class Frames {
 public:
  void Start(const Program& program);
  // Drops every value. No node may be completed afterwards.
  void Clear();

  bool finished() const { return frames_.empty(); }
  bool any_ready() const { return !ready_.empty(); }
  // Each must be completed once, by one of the calls below.
  Ready Next() { return ready_.Pop(); }

  // Takes the outputs, and leaves all of them empty.
  void Complete(Ready node, std::span<Value> outputs, bool dead) {
    Deliver(*node.item, *node.iteration, outputs, dead);
    Leave(*node.iteration);
  }
  // For Enter, Exit and NextIteration.
  void Cross(Ready node, Value value);

 private:
  void Deliver(const Item& item, Iteration& to, std::span<Value> outputs, bool dead);
  void Deliver(const Item& item, Iteration& to, Value value) {
    Deliver(item, to, {&value, 1}, !value);
  }
  void Leave(Iteration& iteration) {
    if (--iteration.busy == 0) Retire(*iteration.frame);
  }
  Frame& Open(const Program::Part& part, int number, Iteration* parent);
  Iteration& Begin(Frame& frame);
  void Enter(Ready node, const Value& value);
  void Continue(Ready node, Value value);
  void Retire(Frame& frame);

  std::list<Frame> frames_;
  Fifo<Ready> ready_;
};

}  // namespace plait::dataflow
