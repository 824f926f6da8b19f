#include <fmt/format.h>

#include <algorithm>

#include "graph/partitioner.h"

namespace plait::graph {
namespace {

constexpr std::size_t kMostListed = 40;

std::string Label(const Draft& draft, Edge edge) {
  const Node& node = draft.graph.nodes[edge.node];
  const std::string name = fmt::format("{}#{}", NameOf(node), edge.node);
  if (edge.output == kControl) return "^" + name;
  return node.outputs > 1 ? fmt::format("{}:{}", name, edge.output) : name;
}

std::string List(const Draft& draft, std::span<const Edge> edges) {
  std::vector<std::string> labels;
  for (const Edge edge : edges.first(std::min(edges.size(), kMostListed))) {
    labels.push_back(Label(draft, edge));
  }
  if (edges.size() > kMostListed)
    labels.push_back(fmt::format("{} more", edges.size() - kMostListed));
  return fmt::format("{}", fmt::join(labels, ", "));
}

std::string Line(const Draft& draft, int index) {
  const Node& node = draft.graph.nodes[index];
  std::vector<Edge> edges;
  ForEachEdge(node, [&](Edge edge) { edges.push_back(edge); });
  std::string line = fmt::format("  {}#{}({})", NameOf(node), index, List(draft, edges));
  if (node.outputs > 0) line += " -> " + draft.SpecOf({index}).ToString();
  if (node.frame != 0) line += fmt::format(", in loop {}", node.frame);
  const std::string where = ToString(draft.notes[index].site);
  return where.empty() ? line + "\n" : fmt::format("{}, at {}\n", line, where);
}

std::string Quoted(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') quoted += '\\';
    quoted += letter;
  }
  return quoted + '"';
}

}  // namespace

std::string Explain(const Draft& draft, const Plan& plan, const Directory& directory) {
  std::size_t values = 0;
  std::size_t groups = 0;
  for (const Transfer& transfer : plan.transfers) {
    values += transfer.edges.size();
    groups += transfer.edges.size() > 1 ? 1 : 0;
  }
  std::string text = fmt::format(
      "function \"{}\": partitions {}, values that cross {}, transfers {}, fused groups {}\n",
      draft.name, plan.partitions.size(), values, plan.transfers.size(), groups);
  const auto is_collective = [&](int index) {
    return draft.graph.nodes[index].kind == Kind::kCollective;
  };
  for (const auto& [device, graph] : plan.partitions) {
    text += fmt::format("partition {}\n", directory.devices[device].text);
    std::size_t listed = 0;
    for (int index = 0; std::cmp_less(index, plan.placed.size()); ++index) {
      if (plan.placed[index] == device && !is_collective(index) && ++listed <= kMostListed)
        text += Line(draft, index);
    }
    if (listed > kMostListed) text += fmt::format("  and {} more\n", listed - kMostListed);
  }
  for (int index = 0; std::cmp_less(index, plan.placed.size()); ++index) {
    if (plan.placed[index] < 0 || !is_collective(index)) continue;
    text +=
        fmt::format("collective of {}\n{}", draft.graph.nodes[index].outputs, Line(draft, index));
  }
  for (const Transfer& transfer : plan.transfers) {
    const int frame = draft.graph.FrameAfter(transfer.edges[0].node);
    text += fmt::format(
        "transfer {} -> {}{}{}: {}\n", directory.devices[transfer.from].text,
        directory.devices[transfer.to].text,
        transfer.edges.size() > 1 ? fmt::format(", {} fused", transfer.edges.size()) : "",
        frame != 0 ? fmt::format(", in each iteration of loop {}", frame) : "",
        List(draft, transfer.edges));
  }
  return text;
}

std::string Graphviz(const Draft& draft, const Plan& plan, const Directory& directory) {
  std::string text = fmt::format("digraph {} {{\n  node [shape=box];\n", Quoted(draft.name));
  std::map<int, std::pair<std::string, std::string>> ends;  // By transfer.
  for (const auto& [device, graph] : plan.partitions) {
    const auto id = [on = device](int index) { return fmt::format("d{}n{}", on, index); };
    text += fmt::format("  subgraph cluster_{} {{\n    label={};\n", device,
                        Quoted(directory.devices[device].text));
    for (int index = 0; const Node& node : graph.nodes) {
      const bool transfers = node.kind == Kind::kSend || node.kind == Kind::kReceive;
      std::string label(NameOf(node));
      if (node.origin >= 0 && !transfers) label += fmt::format("#{}", node.origin);
      text += fmt::format("    {} [label={}];\n", id(index), Quoted(label));
      ForEachEdge(node, [&](Edge edge) {
        text += fmt::format("    {} -> {}{};\n", id(edge.node), id(index),
                            edge.output == kControl ? " [style=dotted]" : "");
      });
      if (transfers) {
        (node.kind == Kind::kSend ? ends[node.number].first : ends[node.number].second) = id(index);
      }
      ++index;
    }
    text += "  }\n";
  }
  for (const auto& [number, pair] : ends) {
    const std::size_t count = plan.transfers[number].edges.size();
    text += fmt::format("  {} -> {} [style=bold, label=\"{}\"];\n", pair.first, pair.second,
                        count > 1 ? fmt::format("{} fused", count) : "");
  }
  return text + "}\n";
}

}  // namespace plait::graph
