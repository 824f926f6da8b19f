// Collectives among devices, as far as a graph knows them: their attributes and their results.
#pragma once

#include "collective/call.h"
#include "graph/draft.h"

namespace plait::graph {

std::string_view NameOf(CollectiveOp collective);
Collective KindOf(CollectiveOp collective);
CallOptions OptionsOf(const CollectiveCall& call);

// A collective's node has its name as the op. In a partition it has these attributes too: its
// "rank", and by rank each member's "devices", which a worker gets as "peers" and "hosts".
Attributes AttributesOf(const CollectiveCall& call);
Result<CollectiveCall> CallOf(const Node& node);

// What a member gets that gives this, or what is wrong with the call.
Result<Spec> ResultOf(const CollectiveCall& call, const Spec& given, int members);

// A function that is nothing but one collective.
Result<Draft> DraftCollective(const CollectiveCall& call, kernels::Specs members);

}  // namespace plait::graph
