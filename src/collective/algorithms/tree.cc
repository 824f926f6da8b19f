#include "collective/algorithms/tree.h"

#include <algorithm>
#include <map>

namespace plait {
namespace {

// Adds the edges of `rank` in a binary tree of `ranks`, whose first is the top.
void AddEdges(const std::vector<int>& ranks, int rank, Edges& edges) {
  const auto node = static_cast<std::size_t>(std::ranges::find(ranks, rank) - ranks.begin());
  if (node == ranks.size()) return;
  if (node > 0) edges.parent = {ranks[(node - 1) / 2]};
  for (const std::size_t child : {2 * node + 1, 2 * node + 2}) {
    if (child < ranks.size()) edges.children.push_back(ranks[child]);
  }
}

// Adds the tree among the first ranks of `groups`, and gives the group of `rank`.
std::vector<int> Descend(const std::vector<std::vector<int>>& groups, int rank, Edges& edges) {
  std::vector<int> leaders;
  std::size_t own = 0;
  for (const std::vector<int>& group : groups) {
    if (std::ranges::binary_search(group, rank)) own = leaders.size();
    leaders.push_back(group[0]);
  }
  AddEdges(leaders, rank, edges);
  return groups[own];
}

// In the order of their first ranks.
std::vector<std::vector<int>> GroupBy(const std::vector<int>& ranks, const Topology& topology,
                                      int Locality::* level) {
  std::vector<std::vector<int>> groups;
  std::map<int, std::size_t> places;
  for (const int rank : ranks) {
    const auto [place, fresh] = places.emplace(topology.locality_of[rank].*level, groups.size());
    (fresh ? groups.emplace_back() : groups[place->second]).push_back(rank);
  }
  return groups;
}

// In the tree whose top is rank 0.
Edges FixedEdges(const Topology& topology, const std::vector<std::vector<int>>& hosts, int rank) {
  Edges edges;
  std::vector<int> host = Descend(hosts, rank, edges);
  for (const auto level : {&Locality::node, &Locality::cache}) {
    if (!topology.locality_of.empty()) host = Descend(GroupBy(host, topology, level), rank, edges);
  }
  std::vector<std::vector<int>> tasks;
  for (int first = 0; const int devices : topology.task_sizes) {
    const auto begin = std::ranges::lower_bound(host, first);
    const auto end = std::ranges::lower_bound(host, first += devices);
    if (begin != end) tasks.emplace_back(begin, end);
  }
  AddEdges(Descend(tasks, rank, edges), rank, edges);
  return edges;
}

// The edges on the way from the root to rank 0 are turned round.
Edges TreeEdges(const Topology& topology, int rank, int root) {
  const std::vector<std::vector<int>> hosts = topology.RanksByHost();
  Edges edges = FixedEdges(topology, hosts, rank);
  std::vector<int> below;
  for (int on_way = root; on_way != rank; on_way = FixedEdges(topology, hosts, on_way).parent[0]) {
    if (on_way == 0) return edges;
    below = {on_way};
  }
  if (!below.empty()) std::erase(edges.children, below[0]);
  edges.children.insert(edges.children.begin(), edges.parent.begin(), edges.parent.end());
  edges.parent = below;
  return edges;
}

}  // namespace

Lanes TreeBroadcast(const Topology& topology, int rank, std::size_t count, int root) {
  const Edges edges = TreeEdges(topology, rank, root);
  return {{count, 0, 0, 0, {{.sources = edges.parent, .targets = edges.children}}}};
}

Lanes TreeReduce(Topology topology, int rank, std::size_t count, int root) {
  topology.locality_of.clear();  // The order of a reduction must not depend on it.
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
