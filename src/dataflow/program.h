// A worker's share of a function, checked and laid out for running. Immutable, and so shared by all
// its steps and iterations.
#pragma once

#include <deque>

#include "dataflow/collective.h"
#include "graph/graph.h"
#include "kernels/op.h"

namespace plait::dataflow {

// A node's state in one iteration.
struct Count {
  std::uint32_t waits = 0;
  // Whether an input was dead. For a Merge: how many more may be, and 0 once it has decided.
  std::uint32_t dead = 0;
};

struct Item;

// One consumer of a node. Those of one output are adjacent.
struct Use {
  const Item* item;
  std::uint32_t slot;  // Of the consumer's input, among those of its frame.
  int output;          // Or graph::kControl.
  bool last;           // It may take the value instead of a copy.
};

struct Item {
  graph::Kind kind;
  std::uint32_t index;  // Among the counts of its frame.
  std::uint32_t first_slot;
  std::uint32_t inputs;
  std::span<const Use> uses;
  const kernels::Op* op;
  const graph::Node* node;
  const Participation* participation = nullptr;  // Of a collective.
};

struct FrameLayout {
  std::vector<Count> counts;  // As each iteration begins.
  std::uint32_t slots = 0;
  int enters = 0;
  std::vector<const Item*> exits;
  int parallel_iterations = 1;
};

struct Program {
  struct Part {
    graph::Partition partition;
    std::vector<Item> items;
    std::vector<Use> uses;
    std::vector<std::shared_ptr<const Participation>> participations;
    std::map<int, FrameLayout> frames;
    std::vector<const Item*> sources;
  };

  static Result<std::shared_ptr<const Program>> Compile(std::vector<graph::Partition> partitions,
                                                        const kernels::Registry& registry,
                                                        int devices);

  std::deque<Part> parts;
  std::size_t arguments = 0;
  std::vector<int> result_devices;
  std::size_t most_outputs = 2;  // Of any one node.
};

}  // namespace plait::dataflow
