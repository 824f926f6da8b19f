#include "collective/tree.h"

#include <algorithm>

namespace plait {
namespace {

// Adds the edges of `rank` in a binary tree of `ranks` whose top is `top`.
void AddEdges(std::vector<int> ranks, int top, int rank, Edges& edges) {
  std::ranges::rotate(ranks, std::ranges::find(ranks, top));
  const auto node = static_cast<std::size_t>(std::ranges::find(ranks, rank) - ranks.begin());
  if (node == ranks.size()) return;
  if (node > 0) edges.parent = {ranks[(node - 1) / 2]};
  for (const std::size_t child : {2 * node + 1, 2 * node + 2}) {
    if (child < ranks.size()) edges.children.push_back(ranks[child]);
  }
}

// Adds the tree among the leaders of `groups`, and gives the group of `rank`. Its leader becomes
// `top`.
std::vector<int> Descend(const std::vector<std::vector<int>>& groups, int& top, int rank,
                         Edges& edges) {
  std::vector<int> leaders;
  std::size_t own = 0;
  for (const std::vector<int>& group : groups) {
    if (std::ranges::count(group, rank) > 0) own = leaders.size();
    leaders.push_back(std::ranges::count(group, top) > 0 ? top : group[0]);
  }
  AddEdges(leaders, std::exchange(top, leaders[own]), rank, edges);
  return groups[own];
}

Edges TreeEdges(const Topology& topology, int rank, int top) {
  Edges edges;
  const std::vector<int> host = Descend(topology.RanksByHost(), top, rank, edges);
  std::vector<std::vector<int>> tasks;
  for (int first = 0; const int devices : topology.task_sizes) {
    const auto begin = std::ranges::lower_bound(host, first);
    const auto end = std::ranges::lower_bound(host, first += devices);
    if (begin != end) tasks.emplace_back(begin, end);
  }
  std::vector<int> task = Descend(tasks, top, rank, edges);
  AddEdges(std::move(task), top, rank, edges);
  return edges;
}

}  // namespace

Lanes TreeBroadcast(const Topology& topology, int rank, std::size_t count, int root) {
  const Edges edges = TreeEdges(topology, rank, root);
  return {{count, 0, 0, 0, {{.sources = edges.parent, .targets = edges.children}}}};
}

Lanes TreeReduce(const Topology& topology, int rank, std::size_t count, int root) {
  return {
      {count, 0, 0, rank == root ? 0 : kNoPart, ReduceSteps(TreeEdges(topology, rank, root), 0)}};
}

std::vector<Step> ReduceSteps(const Edges& edges, std::uint32_t tag) {
  const auto& [parent, children] = edges;
  std::vector<Step> steps = {
      {.final_op = parent.empty(), .targets = parent, .receive_tag = tag, .send_tag = tag}};
  if (!children.empty()) {
    steps[0].sources = children;
    steps[0].sources.insert(steps[0].sources.begin(), kOwnInput);
    steps.push_back({.targets = children, .credit = true, .send_tag = tag + 1});
  }
  if (!parent.empty()) steps.push_back({.sources = parent, .credit = true, .receive_tag = tag + 1});
  return steps;
}

}  // namespace plait
