#include "graph/graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "base/wording.h"
#include "kernels/aten.h"
#include "kernels/op.h"
#include "rendezvous/table.h"

namespace plait::graph {
namespace {

using Describe = std::function<std::string(int)>;

struct Arity {
  std::string_view name;
  std::size_t least_inputs;
  std::size_t most_inputs;
  int least_outputs;
  int most_outputs;
};

constexpr std::array<Arity, kKindCount> kArities = {{
    {"op", 0, kernels::kMostInputs, 1, kernels::kMostOutputs},
    {"constant", 0, 0, 1, 1},
    {"argument", 0, 0, 1, 1},
    {"result", 1, 1, 0, 0},
    {"pass", 1, 1, 1, 1},
    {"predicate", 1, 1, 1, 1},
    {"switch", 2, 2, 2, 2},
    {"merge", 1, kernels::kMostInputs, 1, 2},
    {"enter", 1, 1, 1, 1},
    {"exit", 1, 1, 1, 1},
    {"next_iteration", 1, 1, 1, 1},
    {"send", 1, rendezvous::kLargestBundle, 0, 0},
    {"receive", 0, 0, 1, rendezvous::kLargestBundle},
    {"collective", 1, kMostMembers, 1, kMostMembers},
}};

bool Within(int index, std::size_t count) { return index >= 0 && std::cmp_less(index, count); }

Status CheckFrames(const std::vector<Frame>& frames) {
  if (frames.empty() || frames[0].parent != -1) return Invalid("the graph has no root frame");
  std::vector<int> depth(frames.size());
  for (std::size_t i = 1; i < frames.size(); ++i) {
    if (!Within(frames[i].parent, i)) return Invalid("frame {} does not follow its parent", i);
    depth[i] = depth[frames[i].parent] + 1;
    if (depth[i] > kDeepestNesting) {
      return Invalid("loops nest deeper than the limit of {}", kDeepestNesting);
    }
    if (!Within(frames[i].parallel_iterations - 1LL, kMostParallelIterations)) {
      return Invalid("parallel_iterations is {}, but must be from 1 to {}",
                     frames[i].parallel_iterations, kMostParallelIterations);
    }
  }
  return {};
}

// What is wrong with a node by itself, if anything.
const char* Fault(const Graph& graph, const Node& node) {
  if (static_cast<int>(node.kind) >= kKindCount) return "is of no known kind";
  const Arity& arity = kArities.at(static_cast<std::size_t>(node.kind));
  if (node.inputs.size() < arity.least_inputs || node.inputs.size() > arity.most_inputs ||
      node.outputs < arity.least_outputs || node.outputs > arity.most_outputs) {
    return "has a wrong number of inputs or outputs";
  }
  if (!Within(node.frame, graph.frames.size())) return "is in a frame that does not exist";
  if (node.frame != 0 && node.inputs.empty() && node.controls.empty()) {
    return "is in a loop, but nothing in the loop starts it";
  }
  switch (node.kind) {
    case Kind::kConstant:
      return node.constant ? nullptr : "has no value";
    case Kind::kArgument:
    case Kind::kResult:
      if (!Within(node.number, kernels::kMostInputs)) return "has a number out of range";
      return node.frame == 0 ? nullptr : "is in a loop";
    case Kind::kEnter:
      return Within(node.number, graph.frames.size()) &&
                     graph.frames[node.number].parent == node.frame
                 ? nullptr
                 : "enters a frame that is not a child of its own";
    case Kind::kExit:
    case Kind::kNextIteration:
      return node.frame == 0 ? "is not in a loop" : nullptr;
    default:
      return nullptr;
  }
}

// These two have no value in some iterations, so only the Merge of both may use them.
bool IsIntermittent(const Node& node) {
  return node.kind == Kind::kNextIteration || (node.kind == Kind::kEnter && !node.invariant);
}

const char* EdgeFault(const Graph& graph, const Node& node) {
  const char* fault = nullptr;
  int intermittent = 0;
  const auto check = [&](int source, int output) {
    if (!Within(source, graph.nodes.size()) ||
        (output != kControl && !Within(output, graph.nodes[source].outputs))) {
      fault = "uses an output that does not exist";
    } else if (graph.FrameAfter(source) != node.frame) {
      fault = "uses a value of another frame";
    } else if (IsIntermittent(graph.nodes[source])) {
      ++intermittent;
    }
  };
  for (const auto [source, output] : node.inputs) check(source, output < 0 ? kControl - 1 : output);
  for (const int source : node.controls) check(source, kControl);
  if (fault != nullptr || intermittent == 0) return fault;
  const bool heads_loop = node.kind == Kind::kMerge && intermittent == 2 &&
                          node.inputs.size() == 2 && node.controls.empty() &&
                          !graph.IsBackEdge(node.inputs[0]) && graph.IsBackEdge(node.inputs[1]);
  return heads_loop ? nullptr : "uses an enter or a next_iteration, but is not their merge";
}

// The nodes, and after them one for the end of each frame.
class Precedence {
 public:
  explicit Precedence(const Graph& graph) : nodes_(static_cast<int>(graph.nodes.size())) {
    for (int index = 0; index < nodes_; ++index) {
      const Node& node = graph.nodes[index];
      ForEachEdge(node, [&](Edge edge) {
        if (!graph.IsBackEdge(edge)) arcs_.emplace_back(edge.node, index);
      });
      if (const int frame = graph.FrameAfter(index)) arcs_.emplace_back(index, nodes_ + frame);
      if (node.kind == Kind::kExit) arcs_.emplace_back(nodes_ + node.frame, index);
    }
    waits_.resize(nodes_ + graph.frames.size());
  }

  Result<std::vector<int>> Sort(const Describe& describe) {
    std::vector<std::size_t> first(waits_.size() + 2);
    for (const auto& [from, to] : arcs_) {
      ++first[from + 2];
      ++waits_[to];
    }
    std::partial_sum(first.begin(), first.end(), first.begin());
    std::vector<int> successors(arcs_.size());
    for (const auto& [from, to] : arcs_) successors[first[from + 1]++] = to;

    std::vector<int> order;
    for (int index = 0; std::cmp_less(index, waits_.size()); ++index) {
      if (waits_[index] == 0) order.push_back(index);
    }
    for (std::size_t done = 0; done < order.size(); ++done) {
      for (std::size_t arc = first[order[done]]; arc < first[order[done] + 1]; ++arc) {
        if (--waits_[successors[arc]] == 0) order.push_back(successors[arc]);
      }
    }
    if (order.size() < waits_.size()) return Cycle(describe);
    std::erase_if(order, [&](int index) { return index >= nodes_; });
    return order;
  }

 private:
  // Whatever still waits does so for another that waits, so going back leads into a cycle.
  Status Cycle(const Describe& describe) const {
    constexpr std::size_t kMostNamed = 8;
    std::vector<int> before(waits_.size());
    int start = 0;
    for (const auto& [from, to] : arcs_) {
      if (waits_[from] > 0) before[start = to] = from;
    }
    for (std::size_t step = 0; step < waits_.size(); ++step) start = before[start];
    std::vector<std::string> names;
    std::size_t length = 0;
    int index = start;
    do {
      if (index < nodes_ && ++length <= kMostNamed) names.push_back(describe(index));
      index = before[index];
    } while (index != start);
    return Invalid("there is a cycle of {} nodes, each of which waits for the next: {}", length,
                   fmt::join(names, ", "));
  }

  const int nodes_;
  std::vector<std::pair<int, int>> arcs_;
  std::vector<int> waits_;
};

}  // namespace

std::string_view NameOf(const Node& node) {
  if (node.kind == Kind::kOp || node.kind == Kind::kCollective)
    return kernels::LabelOf(node.op, node.attributes);
  const auto kind = static_cast<std::size_t>(node.kind);
  return kind < kArities.size() ? kArities.at(kind).name : "unknown";
}

Result<std::vector<int>> Validate(const Graph& graph, const Describe& describe) {
  if (graph.nodes.size() > kMostNodes || graph.frames.size() > kMostNodes) {
    return Invalid("the graph has more nodes than the limit of {}", kMostNodes);
  }
  PLAIT_RETURN_IF_ERROR(CheckFrames(graph.frames));
  for (const auto find : {Fault, EdgeFault}) {
    for (int index = 0; const Node& node : graph.nodes) {
      if (const char* fault = find(graph, node)) return Invalid("{} {}", describe(index), fault);
      ++index;
    }
  }
  return Precedence(graph).Sort(describe);
}

}  // namespace plait::graph
