// Where a group's ranks are, as far as the choice and the shape of an algorithm depend on it.
#pragma once

#include <span>
#include <vector>

#include "membership/roster.h"

namespace plait {

struct Topology {
  // `members` are ranks of the roster.
  static Topology Of(const Roster& roster, std::span<const int> members);

  // Whether the group is small enough for each rank to keep a link to every other, and gains
  // nothing from going through one rank of its host.
  bool all_pairs() const { return flat() && size <= (shared_memory ? kMostAllPairs : 4); }
  static constexpr int kMostAllPairs = 8;
  // Whether a rank is as far from any other as from the next: all are on one host, or none share
  // one.
  bool flat() const { return hosts == 1 || hosts == size; }
  // Each ascends.
  std::vector<std::vector<int>> RanksByHost() const;

  // The same, with the ranks of each NUMA node, and in that of each cache, side by side. Only calls
  // that move data may use it: the order of a reduction must not depend on where ranks are bound.
  std::vector<std::vector<int>> RanksByLocality() const;

  int size = 1;
  std::vector<int> task_sizes = {1};  // The runs of adjacent ranks that share a process.
  int hosts = 1;
  bool shared_memory = true;  // No pair needs TCP.
  bool crowded = false;       // As in the roster.
  std::vector<int> host_of;   // By rank, counting hosts as they first come. Empty for one host.
  int threads = 1;            // As in the roster.
  std::vector<Locality> locality_of;  // By rank. Empty if they are all alike.
};

}  // namespace plait
