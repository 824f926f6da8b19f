// Recursive doubling: log N rounds, in each of which a rank swaps its whole partial result with the
// rank whose number differs in one bit. Both merge the lower rank's first, and so agree bit for
// bit. Ranks beyond the largest power of two hand their input to a partner, and get the result.
#pragma once

#include "collective/algorithms/plan.h"

namespace plait {

// No rank is a source twice, or a target twice. Needs two ranks or more.
Lanes DoublingAllReduce(int size, int rank, std::size_t count);

}  // namespace plait
