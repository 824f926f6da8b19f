#include "collective/tree.h"

#include <algorithm>

namespace plait {
namespace {

// Adds the edges of `rank` in a binary tree of `ranks` whose top is `top`.
void AddEdges(std::vector<int> ranks, int top, int rank, Step& step) {
  std::ranges::rotate(ranks, std::ranges::find(ranks, top));
  const auto node = static_cast<std::size_t>(std::ranges::find(ranks, rank) - ranks.begin());
  if (node == ranks.size()) return;
  if (node > 0) step.sources = {ranks[(node - 1) / 2]};
  for (const std::size_t child : {2 * node + 1, 2 * node + 2}) {
    if (child < ranks.size()) step.targets.push_back(ranks[child]);
  }
}

}  // namespace

Lanes TreeBroadcast(const Topology& topology, int rank, std::size_t count, int root) {
  std::vector<int> leaders;
  std::vector<int> own_task;
  int own_leader = 0;
  for (int first = 0; const int devices : topology.task_sizes) {
    const auto holds = [&](int member) { return member >= first && member < first + devices; };
    leaders.push_back(holds(root) ? root : first);
    if (holds(rank)) {
      own_leader = leaders.back();
      for (int device = 0; device < devices; ++device) own_task.push_back(first + device);
    }
    first += devices;
  }
  Step step;
  AddEdges(std::move(leaders), root, rank, step);
  AddEdges(std::move(own_task), own_leader, rank, step);
  return {{count, 0, 0, 0, {step}}};
}

Lanes TreeReduce(const Topology& topology, int rank, std::size_t count, int root) {
  constexpr std::uint32_t kCredit = 1;
  const Step edges = TreeBroadcast(topology, rank, count, root)[0].steps[0];
  const std::vector<int>& parent = edges.sources;
  const std::vector<int>& children = edges.targets;
  std::vector<Step> steps = {{.final_op = rank == root, .targets = parent}};
  if (!children.empty()) {
    steps[0].sources = children;
    steps[0].sources.insert(steps[0].sources.begin(), kOwnInput);
    steps.push_back({.targets = children, .credit = true, .send_tag = kCredit});
  }
  if (rank != root) steps.push_back({.sources = parent, .credit = true, .receive_tag = kCredit});
  return {{count, 0, 0, rank == root ? 0 : kNoPart, std::move(steps)}};
}

}  // namespace plait
