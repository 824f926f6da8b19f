#include "graph/fusion.h"

#include <algorithm>
#include <tuple>

#include "graph/placement.h"
#include "kernels/rules.h"
#include "rendezvous/channel.h"

namespace plait::graph {
namespace {

// Work is counted in elements touched. This much takes about as long as a message does.
constexpr double kSlow = 64 << 10;
constexpr double kPerNode = 128;
constexpr double kMostWorkInGroup = 16 * kSlow;
constexpr double kMostBytesInGroup = 0.875 * rendezvous::kLargestPush;

double Elements(const Spec& spec) {
  if (!spec.shape) return kMostWorkInGroup;
  return static_cast<double>(kernels::Product(*spec.shape, 0, spec.shape->size()));
}

double Work(const Draft& draft, int index) {
  const Node& node = draft.graph.nodes[index];
  if (node.kind == Kind::kExit) return kMostWorkInGroup;
  if (node.kind != Kind::kOp || node.op == "read" || node.op == "reshape") return kPerNode;
  double elements = Elements(draft.notes[index].outputs[0]);
  if (node.op == "matmul") {
    const std::optional<Dims>& left = draft.SpecOf(node.inputs[0]).shape;
    if (left && !left->empty()) elements *= 1 + static_cast<double>((*left)[left->size() - 1]) / 8;
  }
  // These three touch only the rows that they pick.
  const bool picks = node.op == "gather" || node.op == "slice" || node.op == "scatter_add";
  for (const Edge edge : std::span(node.inputs).subspan(picks ? 1 : 0)) {
    elements = std::max(elements, Elements(draft.SpecOf(edge)));
  }
  return kPerNode + elements;
}

struct Timing {
  void Follow(const Timing& earlier, bool crosses) {
    stage = std::max(stage, earlier.stage + (crosses ? 1 : 0));
    lag = std::max(lag, earlier.lag);
    may_block |= earlier.may_block;
    slow_work = std::max(slow_work, earlier.slow_work);
    if (std::tie(earlier.last_slow, earlier.work_since) > std::tie(last_slow, work_since)) {
      last_slow = earlier.last_slow;
      work_since = earlier.work_since;
    }
  }

  int stage = 0;
  int lag = 0;           // The stage of what it follows in the iteration before.
  int last_slow = 0;     // The latest slow work that it follows, as a count in the draft's order.
  double slow_work = 0;  // On the longest path to it.
  double work_since = 0;
  bool may_block = false;
};

struct Timings {
  std::vector<Timing> of_node;
  std::vector<Timing> of_frame;
};

// `before` are those of the iteration before, if they are known.
Timings Time(const Draft& draft, std::span<const int> placed, const Timings* before) {
  const Graph& graph = draft.graph;
  Timings timings = {std::vector<Timing>(graph.nodes.size()),
                     std::vector<Timing>(graph.frames.size())};
  int slow_nodes = 0;
  for (const int index : draft.order) {
    if (placed[index] == kPruned) continue;
    const Node& node = graph.nodes[index];
    Timing& timing = timings.of_node[index];
    double moved = 0;
    ForEachEdge(node, [&](Edge edge) {
      if (graph.IsBackEdge(edge)) {
        if (before == nullptr) return;
        const Timing& carried = before->of_node[edge.node];
        return timing.Follow({.lag = carried.stage,
                              .slow_work = carried.slow_work,
                              .may_block = before->of_frame[node.frame].may_block},
                             false);
      }
      const bool crosses = graph.nodes[edge.node].kind == Kind::kCollective ||
                           (placed[edge.node] != kFloating && placed[edge.node] != placed[index] &&
                            node.kind != Kind::kCollective);
      timing.Follow(timings.of_node[edge.node], crosses);
      if (crosses && edge.output != kControl) moved = std::max(moved, Elements(draft.SpecOf(edge)));
    });
    if (node.kind == Kind::kExit) timing.Follow(timings.of_frame[node.frame], true);
    timing.may_block |= node.kind == Kind::kOp &&
                        (!kernels::Registry::Builtin().Has(node.op) || node.op == "table_update");
    timing.work_since += std::max(moved, Work(draft, index));
    if (timing.work_since > kSlow) {
      timing.last_slow = ++slow_nodes;
      timing.slow_work += std::exchange(timing.work_since, 0);
    }
    timings.of_frame[graph.FrameAfter(index)].Follow(timing, false);
    if (node.kind == Kind::kEnter) timing = {.may_block = timing.may_block};
  }
  return timings;
}

}  // namespace

std::vector<Transfer> Fuse(const Draft& draft, const Directory& directory,
                           std::span<const int> placed, std::vector<Transfer> singles) {
  struct Open {
    std::size_t transfer;
    double bytes;
    double work;
  };
  Timings timings = Time(draft, placed, nullptr);
  if (draft.graph.frames.size() > 1) timings = Time(draft, placed, &timings);
  std::map<std::tuple<int, int, bool, int, int, int, int, double>, Open> open;
  std::vector<Transfer> fused;
  const auto is_gpu = [&](int device) { return directory.devices[device].name.type == "GPU"; };
  for (Transfer& single : singles) {
    const Edge edge = single.edges[0];
    const Timing& timing = timings.of_node[edge.node];
    double bytes = 0;
    bool on_device = false;
    if (edge.output != kControl) {
      const Spec& spec = draft.SpecOf(edge);
      bytes = Elements(spec) * static_cast<double>(SizeOf(spec.dtype));
      on_device = (is_gpu(single.from) || is_gpu(single.to)) &&
                  !Memory::StaysOnHost(spec.dtype, static_cast<std::size_t>(Elements(spec)));
    }
    // All of the next iteration waits for a loop's predicate.
    if (draft.graph.nodes[edge.node].kind != Kind::kPredicate && !timing.may_block &&
        bytes <= kSlow) {
      // Slow work of its own is what all members of its group wait for anyway.
      const double work = timing.work_since == 0 ? 0 : Work(draft, edge.node);
      const Open alone = {fused.size(), bytes, work};
      const auto [entry, first] =
          open.try_emplace({single.from, single.to, on_device, draft.graph.FrameAfter(edge.node),
                            timing.stage, timing.lag, timing.last_slow, timing.slow_work},
                           alone);
      Open& group = entry->second;
      if (!first && fused[group.transfer].edges.size() < rendezvous::kLargestBundle &&
          group.bytes + bytes <= kMostBytesInGroup && group.work + work <= kMostWorkInGroup) {
        fused[group.transfer].edges.push_back(edge);
        group.bytes += bytes;
        group.work += work;
        continue;
      }
      group = alone;
    }
    fused.push_back(std::move(single));
  }
  return fused;
}

}  // namespace plait::graph
