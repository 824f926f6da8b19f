#include "graph/partitioner.h"

#include <set>
#include <unordered_map>

#include "base/hash.h"
#include "base/try.h"
#include "base/wording.h"
#include "graph/placement.h"

namespace plait::graph {
namespace {

// An edge of the function, as one device needs it.
struct DeviceEdge {
  bool operator==(const DeviceEdge&) const = default;
  std::size_t operator()(const DeviceEdge& need) const {
    return Hash().Add(need.edge.node).Add(need.edge.output).Add(need.device).value();
  }

  Edge edge;
  int device = 0;
};

class Cutter {
 public:
  Cutter(const Draft& draft, std::vector<int> placed, Value token)
      : draft_(draft),
        graph_(draft.graph),
        plan_{std::move(placed)},
        token_(std::move(token)),
        copy_of_(graph_.nodes.size()),
        devices_in_(graph_.frames.size()),
        predicates_(graph_.frames.size()) {}

  Result<Plan> Run(const Directory& directory, bool fuse) {
    ForEachPlaced([&](int index, int device) {
      const Node& node = graph_.nodes[index];
      if (IsCollective(index)) return;
      ForEachEdge(node, [&](Edge edge) { Want({edge, device}); });
      for (int frame = std::max(node.frame, graph_.FrameAfter(index));
           frame != 0 && devices_in_[frame].insert(device).second;) {
        frame = graph_.frames[frame].parent;
      }
      if (node.kind == Kind::kPredicate) predicates_[node.frame].push_back(index);
      copy_of_[index] = Copy(index, device);
    });
    PLAIT_RETURN_IF_ERROR(AddDrivers());
    if (fuse) plan_.transfers = Fuse(draft_, directory, plan_.placed, std::move(plan_.transfers));
    for (int number = 0; const Transfer& transfer : plan_.transfers) Connect(transfer, number++);
    int edges = static_cast<int>(plan_.transfers.size());
    ForEachPlaced([&](int index, int /*device*/) {
      if (IsCollective(index)) AddMembers(index, edges++);
    });

    ForEachPlaced([&](int index, int device) {
      if (!IsCollective(index)) Rewire(index, device, copy_of_[index]);
    });
    for (const auto& [place, merge] : drivers_) {
      const auto [frame, device] = place;
      const Edge predicate = Local({{predicates_[frame][0], 0}, device});
      graphs_[device].nodes[merge + 1].inputs[1] = predicate;
    }
    for (auto& [device, graph] : graphs_) {
      graph.frames = graph_.frames;
      plan_.partitions.push_back({device, std::move(graph)});
    }
    return std::move(plan_);
  }

 private:
  template <typename Visit>
  void ForEachPlaced(Visit visit) {
    for (int index = 0; const int device : plan_.placed) {
      if (device >= 0) visit(index, device);
      ++index;
    }
  }

  bool IsCollective(int index) const { return graph_.nodes[index].kind == Kind::kCollective; }

  void Want(DeviceEdge need) {
    if (IsCollective(need.edge.node)) return;
    const int source = plan_.placed[need.edge.node];
    if (source == kFloating) {
      ForEachEdge(graph_.nodes[need.edge.node], [&](Edge edge) { Want({edge, need.device}); });
    } else if (source != need.device && local_.try_emplace(need).second) {
      plan_.transfers.push_back({source, need.device, {need.edge}});
    }
  }

  int Add(int device, Node node) {
    std::vector<Node>& nodes = graphs_[device].nodes;
    nodes.push_back(std::move(node));
    return static_cast<int>(nodes.size()) - 1;
  }

  int Copy(int index, int device) {
    Node copy = graph_.nodes[index];
    copy.origin = index;
    return Add(device, std::move(copy));
  }

  void Rewire(int index, int device, int copy) {
    const Node& node = graph_.nodes[index];
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Edge input = Local({node.inputs[i], device});
      graphs_[device].nodes[copy].inputs[i] = input;
    }
    for (std::size_t i = 0; i < node.controls.size(); ++i) {
      const Edge control = Local({{node.controls[i], kControl}, device});
      graphs_[device].nodes[copy].controls[i] = control.node;
    }
  }

  Edge Local(DeviceEdge need) {
    const auto [node, output] = need.edge;
    if (IsCollective(node)) return local_.at(need);
    if (plan_.placed[node] == need.device) return {copy_of_[node], output};
    if (plan_.placed[node] != kFloating) return local_.at(need);
    const auto [entry, first] = local_.try_emplace({{node, 0}, need.device});
    if (!first) return entry->second;
    const Edge copy = entry->second = {Copy(node, need.device), 0};
    Rewire(node, need.device, copy.node);
    return copy;
  }

  void AddMembers(int index, int number) {
    const Node& node = graph_.nodes[index];
    Ints devices;
    for (const Edge input : node.inputs) devices.push_back(plan_.placed[input.node]);
    for (int rank = 0; const Edge input : node.inputs) {
      Node member = {.kind = Kind::kCollective,
                     .frame = node.frame,
                     .number = number,
                     .origin = index,
                     .inputs = {{copy_of_[input.node]}},
                     .op = node.op,
                     .attributes = node.attributes};
      member.attributes.Add("rank", std::int64_t{rank});
      member.attributes.Add("devices", devices);
      const int device = plan_.placed[input.node];
      local_[{{index, rank++}, device}] = {Add(device, std::move(member))};
    }
  }

  Status AddDrivers() {
    for (int frame = 1; std::cmp_less(frame, graph_.frames.size()); ++frame) {
      if (devices_in_[frame].size() < 2) continue;
      if (predicates_[frame].size() != 1) {
        return Invalid("a loop that spans devices needs one predicate, but has {}",
                       predicates_[frame].size());
      }
      const int parent = graph_.frames[frame].parent;
      for (const int device : devices_in_[frame]) {
        Want({{predicates_[frame][0], 0}, device});
        const int start = parent == 0 ? Add(device, {.kind = Kind::kConstant, .constant = token_})
                                      : drivers_.at({parent, device});
        const int enter = Add(
            device, {.kind = Kind::kEnter, .frame = parent, .number = frame, .inputs = {{start}}});
        const int merge = drivers_[{frame, device}] = enter + 1;
        Add(device, {.kind = Kind::kMerge, .frame = frame, .inputs = {{enter}, {merge + 2}}});
        Add(device, {.kind = Kind::kSwitch,
                     .frame = frame,
                     .outputs = 2,
                     .origin = predicates_[frame][0],
                     .inputs = {{merge}, {}}});
        Add(device, {.kind = Kind::kNextIteration, .frame = frame, .inputs = {{merge + 1, 1}}});
      }
    }
    return {};
  }

  void Connect(const Transfer& transfer, int number) {
    const int frame = graph_.FrameAfter(transfer.edges[0].node);
    const auto end = [&](Kind kind, int peer) {
      return Node{.kind = kind,
                  .frame = frame,
                  .outputs = kind == Kind::kSend ? 0 : static_cast<int>(transfer.edges.size()),
                  .number = number,
                  .origin = transfer.edges[0].node,
                  .peer = static_cast<std::uint64_t>(peer)};
    };
    Node receiver = end(Kind::kReceive, transfer.from);
    if (frame != 0) receiver.controls = {drivers_.at({frame, transfer.to})};
    const int receive = Add(transfer.to, std::move(receiver));
    Node send = end(Kind::kSend, transfer.to);
    for (int slot = 0; const Edge edge : transfer.edges) {
      Edge sent = {copy_of_[edge.node], edge.output};
      Edge received = {receive, slot++};
      if (edge.output == kControl) {
        // The slot's deadness must become that of a node again, for this slot alone.
        sent = {Add(transfer.from, {.kind = Kind::kConstant,
                                    .frame = frame,
                                    .controls = {sent.node},
                                    .constant = token_})};
        received = {Add(transfer.to, {.kind = Kind::kPass, .frame = frame, .inputs = {received}})};
      }
      send.inputs.push_back(sent);
      local_[{edge, transfer.to}] = received;
    }
    Add(transfer.from, std::move(send));
  }

  const Draft& draft_;
  const Graph& graph_;
  Plan plan_;
  const Value token_;
  std::map<int, Graph> graphs_;  // By device.
  std::vector<int> copy_of_;     // By node: its index in its device's graph.
  std::unordered_map<DeviceEdge, Edge, DeviceEdge> local_;
  std::vector<std::set<int>> devices_in_;     // By frame, with the frames inside it.
  std::vector<std::vector<int>> predicates_;  // By frame.
  std::map<std::pair<int, int>, int>
      drivers_;  // The Merge, by frame and device. The Switch follows.
};

}  // namespace

Result<Plan> Cut(const Draft& draft, const Directory& directory, std::vector<int> placed,
                 bool fuse) {
  PLAIT_TRY(Value token, Value::Allocate(nullptr, DType::kBool, {0}));
  return Cutter(draft, std::move(placed), std::move(token)).Run(directory, fuse);
}

}  // namespace plait::graph
