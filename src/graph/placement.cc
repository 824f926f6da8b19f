#include "graph/placement.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "base/try.h"
#include "base/wording.h"

namespace plait::graph {
namespace {

std::vector<bool> Needed(const Draft& draft) {
  std::vector<bool> needed(draft.graph.nodes.size());
  std::vector<int> open = draft.results;
  open.insert(open.end(), draft.effects.begin(), draft.effects.end());
  while (!open.empty()) {
    const int node = open.back();
    open.pop_back();
    if (needed[node]) continue;
    needed[node] = true;
    ForEachEdge(draft.graph.nodes[node], [&](Edge edge) { open.push_back(edge.node); });
    if (draft.notes[node].beside >= 0) open.push_back(draft.notes[node].beside);
  }
  return needed;
}

class Placer {
 public:
  Placer(const Draft& draft, const Directory& directory)
      : draft_(draft), graph_(draft.graph), directory_(directory), leader_(graph_.nodes.size()) {
    std::iota(leader_.begin(), leader_.end(), 0);
  }

  Result<std::vector<int>> Run(std::span<const int> argument_devices, const DeviceName& scope) {
    const std::vector<bool> needed = Needed(draft_);
    std::vector<int> placed(needed.size(), kPruned);
    std::vector<int> order;
    for (const int node : draft_.order) {
      if (!needed[node]) continue;
      if (graph_.Floats(node)) {
        placed[node] = kFloating;
      } else {
        order.push_back(node);
        Tie(node);
      }
    }
    for (const int node : order) PLAIT_RETURN_IF_ERROR(Demand(node, argument_devices));
    std::vector<int> of_group(needed.size(), kPruned);
    for (const int node : order) {
      int& device = of_group[Leader(node)];
      if (device == kPruned) {
        PLAIT_TRY(device, Choose(node, placed, scope));
      }
      placed[node] = device;
    }
    return placed;
  }

 private:
  struct Constraint {
    DeviceName name;
    int node;  // The last that added to it.
  };

  int Leader(int node) {
    while (leader_[node] != node) node = leader_[node] = leader_[leader_[node]];
    return node;
  }

  bool TouchesVariable(const Node& node) const {
    return std::ranges::any_of(node.inputs,
                               [&](Edge edge) { return draft_.SpecOf(edge).variable; });
  }

  void Tie(int index) {
    const Node& node = graph_.nodes[index];
    const auto join = [&](int other) { leader_[Leader(index)] = Leader(other); };
    const bool heads_loop = node.kind == Kind::kMerge && graph_.IsBackEdge(node.inputs.back());
    for (const Edge edge : node.inputs) {
      if (heads_loop || draft_.SpecOf(edge).variable) join(edge.node);
    }
    const int beside = draft_.notes[index].beside;
    if (beside >= 0 && !graph_.Floats(Source(beside))) join(Source(beside));
  }

  Status Demand(int index, std::span<const int> argument_devices) {
    const Node& node = graph_.nodes[index];
    const int request = TouchesVariable(node) ? 0 : draft_.notes[index].request;
    if (request == 0 && node.kind != Kind::kArgument) return {};
    const DeviceName& wanted = node.kind == Kind::kArgument
                                   ? directory_.devices[argument_devices[node.number]].name
                                   : draft_.requests[request];
    const auto [constraint, first] =
        constraints_.try_emplace(Leader(index), Constraint{wanted, index});
    if (first) return {};
    const std::optional<DeviceName> both = wanted.And(constraint->second.name);
    if (!both) {
      return Invalid("{} and {} must share a device, but one is on {} and the other on {}",
                     draft_.Describe(constraint->second.node), draft_.Describe(index),
                     constraint->second.name.ToString(), wanted.ToString());
    }
    constraint->second = {*both, index};
    return {};
  }

  // Looks through what floats, which may come from a value outside its loop.
  int Source(int index) const {
    while (graph_.Floats(index) && !graph_.nodes[index].inputs.empty()) {
      index = graph_.nodes[index].inputs[0].node;
    }
    return index;
  }

  int DeviceOfFirstInput(const Node& node, const std::vector<int>& placed) const {
    for (const Edge edge : node.inputs) {
      if (const int device = placed[Source(edge.node)]; device >= 0) return device;
    }
    return node.controls.empty() ? -1 : std::max(placed[node.controls[0]], -1);
  }

  Result<int> Choose(int index, const std::vector<int>& placed, const DeviceName& scope) {
    const Node& node = graph_.nodes[index];
    const int preferred = DeviceOfFirstInput(node, placed);
    const auto constraint = constraints_.find(Leader(index));
    const bool asks = constraint != constraints_.end();
    // What only passes a value on stays with that value.
    if (!asks && node.kind != Kind::kOp && preferred >= 0) return preferred;
    // The devices of the calls around it complete what it asks for, as far as such a device exists.
    const DeviceName& of_calls = draft_.requests[draft_.notes[index].within];
    const DeviceName own = asks                       ? constraint->second.name
                           : of_calls == DeviceName() ? scope
                                                      : of_calls;
    Result<int> device = directory_.Choose(own.Within(of_calls).Within(scope), preferred);
    if (!device.ok()) device = directory_.Choose(own.Within(of_calls), preferred);
    if (!device.ok()) device = directory_.Choose(own, preferred);
    if (device.ok()) return device;
    return device.status().WithContext(fmt::format(
        "{} cannot be placed", draft_.Describe(asks ? constraint->second.node : index)));
  }

  const Draft& draft_;
  const Graph& graph_;
  const Directory& directory_;
  std::vector<int> leader_;                          // Of the nodes that must share a device.
  std::unordered_map<int, Constraint> constraints_;  // By leader.
};

}  // namespace

Result<std::vector<int>> Place(const Draft& draft, const Directory& directory,
                               std::span<const int> argument_devices, const DeviceName& scope) {
  return Placer(draft, directory).Run(argument_devices, scope);
}

}  // namespace plait::graph
