#include "collective/topology.h"

#include <set>

namespace plait {

Topology Topology::Of(const Roster& roster, std::span<const int> members) {
  Topology topology{.size = static_cast<int>(members.size()), .task_sizes = {}};
  std::set<int> hosts;
  int task = -1;
  for (const int rank : members) {
    const Roster::Member& member = roster.members[rank];
    if (std::exchange(task, member.task) != member.task) topology.task_sizes.push_back(0);
    ++topology.task_sizes.back();
    hosts.insert(member.host);
    topology.shared_memory &= roster.KindBetween(members[0], rank) != LinkKind::kTcp;
  }
  topology.hosts = static_cast<int>(hosts.size());
  return topology;
}

}  // namespace plait
