// Broadcast down a binary tree of tasks, then down one of the devices in each task. A task is
// represented by the root if it has it, else by its first device, so the value enters it once.
#pragma once

#include "collective/plan.h"
#include "collective/topology.h"

namespace plait {

Lanes TreeBroadcast(const Topology& topology, int rank, std::size_t count, int root);

// Reduces up the same tree: each rank merges its input with its children's results, in that order.
Lanes TreeReduce(const Topology& topology, int rank, std::size_t count, int root);

}  // namespace plait
