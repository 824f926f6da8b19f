#include "collective/algorithms/topology.h"

#include <algorithm>
#include <map>

namespace plait {

Topology Topology::Of(const Roster& roster, std::span<const int> members) {
  Topology topology{.size = static_cast<int>(members.size()),
                    .task_sizes = {},
                    .crowded = roster.crowded,
                    .threads = roster.threads};
  std::map<int, int> hosts;
  int task = -1;
  for (const int rank : members) {
    const Roster::Member& member = roster.members[rank];
    if (std::exchange(task, member.task) != member.task) topology.task_sizes.push_back(0);
    ++topology.task_sizes.back();
    topology.host_of.push_back(hosts.emplace(member.host, hosts.size()).first->second);
    topology.locality_of.push_back(member.locality);
    topology.shared_memory &= roster.KindBetween(members[0], rank) != LinkKind::kTcp;
  }
  topology.hosts = static_cast<int>(hosts.size());
  if (topology.hosts == 1) topology.host_of.clear();
  if (std::ranges::count(topology.locality_of, topology.locality_of[0]) == topology.size)
    topology.locality_of = std::vector<Locality>();
  return topology;
}

std::vector<std::vector<int>> Topology::RanksByHost() const {
  std::vector<std::vector<int>> ranks(hosts);
  for (int rank = 0; rank < size; ++rank)
    ranks[host_of.empty() ? 0 : host_of[rank]].push_back(rank);
  return ranks;
}

std::vector<std::vector<int>> Topology::RanksByLocality() const {
  std::vector<std::vector<int>> ranks = RanksByHost();
  if (locality_of.empty()) return ranks;
  for (std::vector<int>& host : ranks)
    std::ranges::stable_sort(host, {}, [&](int rank) { return locality_of[rank]; });
  return ranks;
}

}  // namespace plait
