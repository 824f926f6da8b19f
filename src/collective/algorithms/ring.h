// The ring family.
//
// An all-reduce among N ranks runs S rings side by side, its *subdivisions*. Each has its own order
// of the ranks, so that the links inside a process are used in more than one direction. The tensor
// is cut into N * S *fields*; field c * S + s is *chunk* c of subdivision s, and is one lane.
//
// A field goes round twice. In pass 0 it starts at position c, and each next rank merges it into
// its own; position c - 1 ends with the whole reduction and applies the final op. In pass 1 that
// result goes round and overwrites. Each rank so sends 2 (N - 1) / N of the tensor, and since one
// rank computes each element, all get the same bits.
#pragma once

#include <span>
#include <vector>

#include "collective/algorithms/plan.h"
#include "collective/algorithms/topology.h"

namespace plait {

// The ranks in the order of one subdivision. Tasks keep their order. In a task of d devices,
// position i holds device j = (i + |offset|) mod d, or d - 1 - j if the offset is negative.
std::vector<int> RingOrder(const Topology& topology, int offset);

// The fewest that bring fields to 4 MiB, but at most twice the devices of an average task.
int DefaultSubdivisions(const Topology& topology, std::size_t bytes);
std::vector<int> DefaultOffsets(const Topology& topology, int subdivisions);

// The elements of each of `parts` parts, a whole number of cache lines. The last may be shorter.
std::size_t PartSize(std::size_t count, std::size_t parts, std::size_t element_bytes);

Lanes RingAllReduce(const Topology& topology, int rank, std::size_t count,
                    std::size_t element_bytes, std::span<const int> offsets);

// One ring and one pass. `counts` has the elements of each rank's part.
Lanes RingAllGather(const Topology& topology, int rank, std::span<const std::size_t> counts);

}  // namespace plait
