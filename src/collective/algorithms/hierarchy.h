// Collectives that cross the network as little as they can, for hosts with any numbers of ranks.
//
// An all-reduce is cut into *rails*, each with its own *leader* on every host, so that several
// ranks share a host's work. A rail is reduced up a tree to its leader, then among the leaders, and
// spread down the tree again. Among few hosts, or for a large tensor, the leaders form a ring, and
// each host sends 2 (H - 1) / H of the tensor. Otherwise they form two binary trees, each for half
// of the rail, in which a leaf of one is an inner node of the other: as few bytes, in 2 log H hops.
//
// In an all-gather each rank's part hops from host to host, and goes round inside each. A
// reduce-scatter takes the same paths backwards.
//
// One rank finishes each element, so all get the same bits. A rank's links do not grow with the
// job.
#pragma once

#include <span>

#include "collective/algorithms/plan.h"
#include "collective/algorithms/topology.h"

namespace plait {

inline constexpr std::size_t kArityInHost = 4;

// The ranks of each host.
using Hosts = std::vector<std::vector<int>>;

bool HostsFormTrees(std::size_t hosts, std::size_t bytes);
Lanes HierarchicalAllReduce(const Hosts& hosts, int rank, std::size_t count,
                            std::size_t element_bytes);

// For compression, which loses a little at each hop between hosts. The leaders of all other hosts
// send straight to the rank that finishes a field or a part, so each value crosses once on its way
// there. That takes as few bytes as a ring, but a link to every host. Fields begin at multiples of
// `alignment`.
Lanes OneCrossingAllReduce(const Hosts& hosts, int rank, std::size_t count, std::size_t alignment);
Lanes OneCrossingReduceScatter(const Hosts& hosts, int rank, std::span<const std::size_t> counts);

// For the exchange of signatures: up each host's tree, doubling among the leaders, and down again.
std::vector<Step> HierarchicalExchange(const Hosts& hosts, int rank);

// `counts` has the elements of each rank's part.
Lanes HierarchicalAllGather(const Hosts& hosts, int rank, std::span<const std::size_t> counts);
Lanes HierarchicalReduceScatter(const Hosts& hosts, int rank, std::span<const std::size_t> counts);

}  // namespace plait
