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

}  // namespace plait
