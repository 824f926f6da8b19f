// Algorithms in which every rank talks straight to every other. They take the fewest hops and
// copies, and so win among the few ranks of one host.
//
// The reductions combine all operands at once and in rank order. So they give the same bits, and
// half types are rounded only once.
#pragma once

#include <span>

#include "collective/algorithms/plan.h"

namespace plait {

// Every rank sends its whole input to all, and reduces the whole: one hop.
Lanes OneShotAllReduce(int size, int rank, std::size_t count);

// Each rank reduces one part of the tensor and sends the result to all: two hops, but only
// 2 (N - 1) / N of the tensor. All sends are loans, so mapped buffers are read in place.
Lanes DirectAllReduce(int size, int rank, std::size_t count, std::size_t element_bytes);

Lanes DirectReduce(int size, int rank, std::size_t count, int root);
Lanes DirectBroadcast(int size, int rank, std::size_t count, int root);

// `counts` has the elements of each rank's part.
Lanes DirectReduceScatter(int rank, std::span<const std::size_t> counts);
Lanes DirectAllGather(int rank, std::span<const std::size_t> counts);

// Gather, scatter and all-to-all: part p of the input goes to rank p, and part p of the output
// comes from it. A side that is one whole has only the root at its other end.
Lanes PairwiseMoves(int size, int rank, std::span<const std::size_t> inputs,
                    std::span<const std::size_t> outputs, int root);

}  // namespace plait
