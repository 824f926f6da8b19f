// Chooses an algorithm by size and topology, and makes its plan. Pure: ranks that agree on the call
// get plans that fit together.
#pragma once

#include <span>

#include "collective/call.h"
#include "collective/plan.h"
#include "collective/topology.h"

namespace plait {

// Those that can be forced.
std::span<const Algorithm> AlgorithmsFor(Collective kind);

// Reads only the subdivisions from `options`.
Plan MakePlan(const Topology& topology, int rank, const Signature& signature,
              const CallOptions& options);

// An all-gather of `bytes` from each rank that needs no exchange of signatures to ride in.
Plan MakeGatherPlan(const Topology& topology, int rank, std::size_t bytes);

// Up to this size an all-reduce by default is a one-shot that rides, over shared memory.
std::size_t ExpressBytes(const Topology& topology);

// The steps of the exchange of signatures, which depend on nothing but the group.
std::vector<Step> ExchangeSteps(const Topology& topology, int rank);

}  // namespace plait
