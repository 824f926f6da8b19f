#include "dataflow/frames.h"

#include "base/hash.h"

namespace plait::dataflow {

using graph::Kind;

void Frames::Start(const Program& program) {
  for (const Program::Part& part : program.parts) {
    Frame& root = Open(part, 0, nullptr);
    Iteration& only = *root.iterations.front();
    only.busy = part.sources.size();
    for (const Item* source : part.sources) ready_.Push({source, &only});
    Retire(root);
  }
}

void Frames::Clear() {
  frames_.clear();
  ready_ = {};
}

Frame& Frames::Open(const Program::Part& part, int number, Iteration* parent) {
  const FrameLayout& layout = part.frames.at(number);
  Frame& frame = frames_.emplace_front(
      Frame{.part = &part, .layout = &layout, .parent = parent, .enters_left = layout.enters});
  frame.self = frames_.begin();
  if (parent != nullptr) {
    frame.id = Hash().Add(parent->frame->id).Add(parent->number).Add(number).value();
    frame.exited.resize(layout.counts.size());
    parent->loops[&layout] = &frame;
    ++parent->busy;
  }
  Begin(frame);
  return frame;
}

Iteration& Frames::Begin(Frame& frame) {
  std::unique_ptr<Iteration> made;
  if (frame.spare.empty()) {
    made = std::make_unique<Iteration>(Iteration{.frame = &frame});
    made->slots.resize(frame.layout->slots);
  } else {
    made = std::move(frame.spare.back());
    frame.spare.pop_back();
  }
  Iteration& iteration = *made;
  iteration.number = frame.begun++;
  iteration.counts = frame.layout->counts;
  frame.iterations.Push(std::move(made));
  for (const auto& [item, value] : frame.invariants) Deliver(*item, iteration, value);
  for (auto& [item, value] : frame.parked) Deliver(*item, iteration, std::move(value));
  frame.parked.clear();
  frame.continues = false;
  return iteration;
}

void Frames::Deliver(const Item& item, Iteration& to, std::span<Value> outputs, bool dead) {
  for (const Use& use : item.uses) {
    Count& count = to.counts[use.item->index];
    const bool merges = use.item->kind == Kind::kMerge;
    if (merges && use.output != graph::kControl && count.dead == 0) continue;  // It has decided.
    if (use.output == graph::kControl) {
      if (dead && !merges) count.dead = 1;
    } else if (Value& value = outputs[use.output]) {
      to.slots[use.slot] = use.last ? std::move(value) : Value(value);
      if (merges) count.dead = 0;
    } else if (!merges) {
      count.dead = 1;
    } else if (--count.dead > 0) {
      continue;
    }
    if (--count.waits == 0) {
      ++to.busy;
      ready_.Push({use.item, &to});
    }
  }
  for (Value& unused : outputs) unused = {};
}

void Frames::Cross(Ready node, Value value) {
  Frame& frame = *node.iteration->frame;
  if (node.item->kind == Kind::kEnter) {
    Enter(node, value);
  } else if (node.item->kind == Kind::kNextIteration) {
    Continue(node, std::move(value));
  } else if (value && !frame.exited[node.item->index]) {
    frame.exited[node.item->index] = true;
    Deliver(*node.item, *frame.parent, std::move(value));
  }
  value = {};
  Leave(*node.iteration);
}

void Frames::Enter(Ready node, const Value& value) {
  const Program::Part& part = *node.iteration->frame->part;
  const int number = node.item->node->number;
  const auto& loops = node.iteration->loops;
  const auto open = loops.find(&part.frames.at(number));
  Frame& loop = open != loops.end() ? *open->second : Open(part, number, node.iteration);
  // The first iteration cannot retire before the last Enter, so none has been missed.
  const bool invariant = node.item->node->invariant;
  if (invariant) loop.invariants.emplace_back(node.item, value);
  for (std::size_t i = 0; i < (invariant ? loop.iterations.size() : 1); ++i) {
    Deliver(*node.item, *loop.iterations[i], value);
  }
  if (--loop.enters_left == 0) Retire(loop);
}

// A dead value begins no iteration, but is kept in case another does: then every node runs in it.
void Frames::Continue(Ready node, Value value) {
  Frame& frame = *node.iteration->frame;
  const std::uint64_t next = node.iteration->number + 1;
  if (next < frame.begun) {
    const std::uint64_t oldest = frame.iterations.front()->number;
    return Deliver(*node.item, *frame.iterations[next - oldest], std::move(value));
  }
  frame.continues |= bool{value};
  frame.parked.emplace_back(node.item, std::move(value));
  if (frame.continues &&
      std::cmp_less(frame.iterations.size(), frame.layout->parallel_iterations)) {
    Begin(frame);
  }
}

void Frames::Retire(Frame& frame) {
  while (!frame.iterations.empty()) {
    if (frame.enters_left > 0 || frame.iterations.front()->busy > 0) return;
    frame.spare.push_back(frame.iterations.Pop());
    if (frame.continues) Begin(frame);
  }
  Iteration* parent = frame.parent;
  if (parent != nullptr) {
    for (const Item* exit : frame.layout->exits) {
      if (!frame.exited[exit->index]) Deliver(*exit, *parent, {});
    }
    parent->loops.erase(frame.layout);
  }
  frames_.erase(frame.self);
  if (parent != nullptr) Leave(*parent);
}

}  // namespace plait::dataflow
