// Algorithms in which every rank talks straight to every other. They take the fewest hops and
// copies, and so win among the few ranks of one host.
//
// Both reductions combine all operands at once and in rank order. So they give the same bits, and
// half types are rounded only once.
#pragma once

#include "collective/plan.h"

namespace plait {

// Every rank sends its whole input to all, and reduces the whole: one hop.
Lanes OneShotAllReduce(int size, int rank, std::size_t count);

// Each rank reduces one part of the tensor and sends the result to all: two hops, but only
// 2 (N - 1) / N of the tensor. All sends are loans, so mapped buffers are read in place.
Lanes DirectAllReduce(int size, int rank, std::size_t count, std::size_t element_bytes);

Lanes DirectBroadcast(int size, int rank, std::size_t count, int root);
Lanes DirectAllGather(int size, int rank, std::size_t count);

}  // namespace plait
