// Collectives among devices, as ordinary nodes. Their transfers are then edges like any other: they
// get keys for each call and iteration, carry deadness, and are fused.
#pragma once

#include "graph/drafter.h"

namespace plait::graph {

inline constexpr std::size_t kMostMembers = 256;

std::string_view NameOf(CollectiveOp collective);

// Every member talks to every other. A large all-reduce is a reduce-scatter and an all-gather, in
// which each member sends 2(N-1)/N of the tensor. All members reduce in the same order.
Result<Edges> Collect(Drafter& drafter, CollectiveOp collective, const Edges& members, ReduceOp op,
                      Site site);

// A function that is nothing but that.
Result<Draft> DraftCollective(CollectiveOp collective, kernels::Specs members, ReduceOp op);

}  // namespace plait::graph
