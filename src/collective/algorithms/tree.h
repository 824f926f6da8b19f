// Broadcast down a binary tree of hosts, then of the NUMA nodes in each, of their caches, of the
// tasks there and of their devices, so that the value enters each once. All roots use the same
// edges, or a rank would in time have a link to every other.
#pragma once

#include "collective/algorithms/plan.h"
#include "collective/algorithms/topology.h"

namespace plait {

// A rank's neighbours in a tree.
struct Edges {
  std::vector<int> parent;  // Empty at the top.
  std::vector<int> children;
};

Lanes TreeBroadcast(const Topology& topology, int rank, std::size_t count, int root);

// Reduces up the same tree.
Lanes TreeReduce(Topology topology, int rank, std::size_t count, int root);

// A rank merges its input with its children's results, in that order. It uses `tag` and the next.
std::vector<Step> ReduceSteps(const Edges& edges, std::uint32_t tag);

}  // namespace plait
