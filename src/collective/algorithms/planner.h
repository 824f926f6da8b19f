// Chooses an algorithm by size and topology, and makes its plan. Pure: ranks that agree on the call
// get plans that fit together.
#pragma once

#include <span>

#include "collective/algorithms/plan.h"
#include "collective/algorithms/topology.h"
#include "collective/call.h"

namespace plait {

// Those that can be forced.
std::span<const Algorithm> AlgorithmsFor(Collective kind);

// The call must be valid. Only the sizes of its tensors are read.
Plan MakePlan(const Topology& topology, int rank, const Call& call);

// What all ranks follow instead if any has its tensors on an accelerator. Nothing is inline, and it
// gives the same bits.
Plan MakeDevicePlan(const Topology& topology, int rank, const Call& call);

// One side of a send that was not inline in its offer, as bytes.
Plan MakeTransferPlan(const Topology& topology, bool sends, int peer, std::size_t bytes);

// An all-gather of `bytes` from each rank that needs no exchange of signatures to carry it.
Plan MakeGatherPlan(const Topology& topology, int rank, std::size_t bytes);

// The steps of the exchange of signatures, which depend on nothing but the group.
std::vector<Step> ExchangeSteps(const Topology& topology, int rank);

}  // namespace plait
