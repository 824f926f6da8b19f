#include "dataflow/program.h"

#include <algorithm>
#include <numeric>

#include "base/try.h"
#include "base/wording.h"

namespace plait::dataflow {
namespace {

using graph::Edge;
using graph::Kind;
using graph::Node;

Result<const kernels::Op*> FindOp(const Node& node, const kernels::Registry& registry) {
  PLAIT_TRY(const kernels::Op* op, registry.Find(node.op));
  PLAIT_RETURN_IF_ERROR(op->CheckUse(node.inputs.size(), node.attributes, node.outputs));
  return op;
}

Count FirstCount(const graph::Graph& graph, const Node& node) {
  const auto inputs = static_cast<std::uint32_t>(node.inputs.size());
  const auto controls = static_cast<std::uint32_t>(node.controls.size());
  if (node.kind != Kind::kMerge) return {inputs + controls, 0};
  // The head of a loop gets only one of its two inputs in each iteration.
  return {controls + 1, graph.IsBackEdge(node.inputs.back()) ? 1 : inputs};
}

void Link(Program::Part& part) {
  const std::vector<Node>& nodes = part.partition.graph.nodes;
  std::vector<std::size_t> first(nodes.size() + 2);
  for (const Node& node : nodes) ForEachEdge(node, [&](Edge edge) { ++first[edge.node + 2]; });
  std::partial_sum(first.begin(), first.end(), first.begin());
  part.uses.resize(first.back());
  for (const Item& item : part.items) {
    std::uint32_t slot = item.first_slot;
    ForEachEdge(*item.node, [&](Edge edge) {
      part.uses[first[edge.node + 1]++] = {&item, slot++, edge.output, false};
    });
  }
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    const auto uses = std::span(part.uses).subspan(first[index], first[index + 1] - first[index]);
    if (!std::ranges::is_sorted(uses, {}, &Use::output)) {
      std::ranges::stable_sort(uses, {}, &Use::output);
    }
    for (std::size_t i = 0; i < uses.size(); ++i) {
      uses[i].last = i + 1 == uses.size() || uses[i + 1].output != uses[i].output;
    }
    part.items[index].uses = uses;
  }
}

Status Lay(Program& program, Program::Part& part, const kernels::Registry& registry) {
  const graph::Graph& graph = part.partition.graph;
  const auto describe = [&](int index) {
    const Node& node = graph.nodes[index];
    return fmt::format("{}#{}", NameOf(node), node.origin >= 0 ? node.origin : index);
  };
  PLAIT_RETURN_IF_ERROR(graph::Validate(graph, describe).status());
  part.items.reserve(graph.nodes.size());
  part.frames[0];
  for (const Node& node : graph.nodes) {
    FrameLayout& frame = part.frames[node.frame];
    frame.parallel_iterations = graph.frames[node.frame].parallel_iterations;
    Item& item = part.items.emplace_back(Item{node.kind,
                                              static_cast<std::uint32_t>(frame.counts.size()),
                                              frame.slots,
                                              static_cast<std::uint32_t>(node.inputs.size()),
                                              {},
                                              nullptr,
                                              &node});
    frame.counts.push_back(FirstCount(graph, node));
    frame.slots += item.inputs;
    if (frame.counts.back().waits == 0) part.sources.push_back(&item);
    program.most_outputs = std::max<std::size_t>(program.most_outputs, node.outputs);
    const auto number = static_cast<std::size_t>(node.number);
    if (node.kind == Kind::kOp) {
      const Result<const kernels::Op*> op = FindOp(node, registry);
      if (!op.ok())
        return op.status().WithContext(describe(static_cast<int>(part.items.size()) - 1));
      item.op = *op;
    } else if (node.kind == Kind::kCollective) {
      const Result<std::shared_ptr<const Participation>> participation = Participation::Of(node);
      if (!participation.ok())
        return participation.status().WithContext(
            describe(static_cast<int>(part.items.size()) - 1));
      item.participation = part.participations.emplace_back(*participation).get();
    } else if (node.kind == Kind::kEnter) {
      ++part.frames[node.number].enters;
    } else if (node.kind == Kind::kExit) {
      frame.exits.push_back(&item);
    } else if (node.kind == Kind::kArgument) {
      program.arguments = std::max(program.arguments, number + 1);
    } else if (node.kind == Kind::kResult) {
      std::vector<int>& devices = program.result_devices;
      devices.resize(std::max(devices.size(), number + 1), -1);
      if (std::exchange(devices[number], part.partition.device) >= 0) {
        return Invalid("two nodes give result {}", number);
      }
    }
  }
  Link(part);
  return {};
}

}  // namespace

Result<std::shared_ptr<const Program>> Program::Compile(std::vector<graph::Partition> partitions,
                                                        const kernels::Registry& registry,
                                                        int devices) {
  auto program = std::make_shared<Program>();
  for (graph::Partition& partition : partitions) {
    if (partition.device < 0 || partition.device >= devices) {
      return Invalid("the worker has no device {}", partition.device);
    }
    PLAIT_RETURN_IF_ERROR(
        Lay(*program, program->parts.emplace_back(Part{std::move(partition)}), registry));
  }
  if (const auto gap = std::ranges::find(program->result_devices, -1);
      gap != program->result_devices.end()) {
    return Invalid("no node gives result {}", gap - program->result_devices.begin());
  }
  return std::shared_ptr<const Program>(std::move(program));
}

}  // namespace plait::dataflow
