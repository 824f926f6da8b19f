// Cuts a placed function into one graph for each device.
//
// A value that another device needs becomes a Send and a Receive, once for each destination. A
// control edge travels as an empty constant. In a loop that spans devices, each has a *driver*: a
// loop of its own that runs on the real loop's predicate, and starts that iteration's Receives. A
// collective becomes a node on each member's device.
#pragma once

#include "graph/directory.h"
#include "graph/fusion.h"

namespace plait::graph {

struct Plan {
  std::vector<int> placed;
  std::vector<Transfer> transfers;  // The index of each is the edge in its key.
  std::vector<Partition> partitions;
};

Result<Plan> Cut(const Draft& draft, const Directory& directory, std::vector<int> placed,
                 bool fuse);

// The partitions, the transfers and the fused groups, as text or for Graphviz.
std::string Explain(const Draft& draft, const Plan& plan, const Directory& directory);
std::string Graphviz(const Draft& draft, const Plan& plan, const Directory& directory);

}  // namespace plait::graph
