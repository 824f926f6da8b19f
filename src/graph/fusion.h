// Which values travel together.
//
// Fusing makes every consumer wait for every producer. That cannot deadlock here, because of
// *stages*: a node's stage is the most transfers on any path to it, and only values whose producers
// have one stage s are fused. Their consumers all have a stage above s, and no edge leads to a
// lower one, so with all groups applied together there is still no cycle. A collective counts as
// a single node, and so does a loop from outside. Inside, stages count anew in each iteration, and
// only a back edge leaves one, for the next.
//
// Groups are then split so that no value waits long: members must follow the same slow work, and a
// group has a bound on its bytes and its work. In a loop that includes what they follow in the
// iteration before, so that a value which could run ahead is not tied to one that cannot. An op
// that is not built in may wait for anything, so nothing that follows one is fused. Where either
// end is a GPU, what stays in host memory travels apart from the rest, and so never waits for a
// device's copy.
#pragma once

#include <span>

#include "graph/directory.h"
#include "graph/draft.h"

namespace plait::graph {

// Values, or controls, that go from one device to another in one message.
struct Transfer {
  int from = 0;
  int to = 0;
  std::vector<Edge> edges;
};

// `singles` have one edge each. `placed` is from Place.
std::vector<Transfer> Fuse(const Draft& draft, const Directory& directory,
                           std::span<const int> placed, std::vector<Transfer> singles);

}  // namespace plait::graph
