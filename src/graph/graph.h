// A dataflow graph: a whole function, or one device's share of it.
//
// Every node runs once in each iteration of its frame. An ordinary one waits for all its inputs and
// controls, and if any is dead it is skipped, and all that leaves it is dead.
#pragma once

#include <compare>
#include <functional>
#include <string>
#include <vector>

#include "plait/attributes.h"
#include "tensor/value.h"

namespace plait::graph {

inline constexpr int kMostNodes = 1 << 22;
inline constexpr int kDeepestNesting = 64;  // Of loops, branches and calls together.
inline constexpr int kMostParallelIterations = 1024;

// The numbers cross the wire, so new kinds go at the end.
enum class Kind : std::uint8_t {
  kOp,
  kConstant,
  kArgument,
  kResult,
  kPass,           // Gives its input, even a variable.
  kPredicate,      // The same, for the one value that decides whether a loop goes on.
  kSwitch,         // Gives input 0 on output 1 if input 1 is true, else on output 0.
  kMerge,          // Gives the first live input, and its index. Dead controls do not kill it.
  kEnter,          // Into the first iteration of a loop, or into all if it is invariant.
  kExit,           // Out of a loop; dead only if it was in every iteration.
  kNextIteration,  // Into the next one, which begins only if one of these is live.
  kSend,           // These two run even if they are dead, and carry several values if fused.
  kReceive,
  // In a function it has an input and an output for each member, and in a partition those of one.
  // It runs even if it is dead, and all its outputs are dead if any input is.
  kCollective,
};
inline constexpr int kKindCount = 14;
inline constexpr int kMostMembers = 256;

inline constexpr int kControl = -1;  // In place of an output.

struct Edge {
  auto operator<=>(const Edge&) const = default;

  int node = 0;
  int output = 0;
};

struct Node {
  Kind kind = Kind::kOp;
  bool invariant = false;
  int frame = 0;
  int outputs = 1;
  // Which argument or result; the frame that is entered; the edge of a transfer's or a collective's
  // key.
  int number = 0;
  int origin = -1;         // In a partition: the function's node that errors name.
  std::uint64_t peer = 0;  // The other end of a transfer: a device, and on a worker an incarnation.
  std::vector<Edge> inputs;
  std::vector<int> controls;
  std::string op;
  Attributes attributes;
  Value constant;
};

// The root, or a loop.
struct Frame {
  int parent = -1;  // Comes earlier.
  int parallel_iterations = 1;
};

struct Graph {
  // The frame in which a node's outputs are.
  int FrameAfter(int index) const {
    const Node& node = nodes[index];
    if (node.kind == Kind::kEnter) return node.number;
    return node.kind == Kind::kExit ? frames[node.frame].parent : node.frame;
  }
  bool IsBackEdge(Edge edge) const { return nodes[edge.node].kind == Kind::kNextIteration; }
  // Such a node is not placed, but repeated on every device that needs it.
  bool Floats(int index) const {
    const Node& node = nodes[index];
    return node.kind == Kind::kConstant ? node.controls.empty()
                                        : node.kind == Kind::kEnter && node.invariant;
  }

  std::vector<Node> nodes;
  std::vector<Frame> frames = {Frame()};
};

// Visits a node's inputs, and then its controls.
template <typename Visit>
void ForEachEdge(const Node& node, Visit visit) {
  for (const Edge edge : node.inputs) visit(edge);
  for (const int control : node.controls) visit(Edge{control, kControl});
}

struct Partition {
  int device = 0;
  Graph graph;
};

// The op's name, or the kind's.
std::string_view NameOf(const Node& node);

// Checks all that an executor relies on, whatever the graph holds. Gives the nodes in an order in
// which each follows its inputs, but for back edges, and a loop's exits follow all that is in it.
Result<std::vector<int>> Validate(const Graph& graph,
                                  const std::function<std::string(int)>& describe);

}  // namespace plait::graph
