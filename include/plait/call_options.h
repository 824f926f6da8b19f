// What a collective call can be told beyond its tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/cancellation.h"
#include "plait/future.h"
#include "plait/tensor.h"

namespace plait {

// The numbers cross the wire, so new ones go at the end.
enum class Algorithm : std::uint8_t {
  kAuto,     // By size and topology.
  kRing,     // all_reduce, all_gather, reduce_scatter.
  kDirect,   // All but barrier: every rank talks to every other, and moves only what it must.
  kOneShot,  // all_reduce: every rank reduces the whole.
  kRecursiveDoubling,  // all_reduce.
  kTree,               // broadcast, reduce.
  kHierarchical,  // all_reduce, all_gather, reduce_scatter: inside each host, and between hosts.
};

// auto, ring, direct, one_shot, recursive_doubling, tree and hierarchical.
std::string_view Name(Algorithm algorithm);
Result<Algorithm> ParseAlgorithm(std::string_view name);

// How float32 values travel between hosts.
enum class Compression : std::uint8_t {
  kNone,
  kBFloat16,  // Rounded to nearest.
  kInt8,      // In blocks of 256 values, each with a scale of its own.
};

// none, bfloat16 and int8.
std::string_view Name(Compression compression);
Result<Compression> ParseCompression(std::string_view name);

// All ranks must agree on the key, the algorithm, the subdivisions and the compression.
struct CallOptions {
  // Calls without a key match by their order in the group, and run in that order. Calls with one
  // match by key, in any order, and must agree on the shape too. At most 1,024 bytes.
  std::string key;

  Algorithm algorithm = Algorithm::kAuto;

  // How many rings an all-reduce runs side by side, at most 64. 0 chooses by size. Giving this or
  // the offsets selects the ring.
  int subdivisions = 0;
  // One for each ring: how far the devices of each process are rotated, and reversed if negative.
  std::vector<int> subdivision_offsets;

  // For a receive: takes any type, and a message shorter than the tensor, whose rest then stays.
  bool compare_bytes_only = false;

  // The call is aborted on every rank if it takes longer, from when it is the first in its queue.
  // The default is the group's.
  std::optional<Duration> timeout;
  // The call is aborted on every rank if this scope is cancelled.
  std::optional<CancellationScope> cancellation;
  // For a call that may stay open, as a receive for a rare message: it has no deadline, and causes
  // no warning, until Future::ExpireAfter.
  bool standing = false;

  // For a sum or a mean of float32 in host memory, by all_reduce or reduce_scatter. Sums are still
  // taken in float32, and nothing is lost inside a host.
  Compression compress = Compression::kNone;
  // Error feedback for a compressed all_reduce: contiguous float32, as long as the tensor, and zero
  // at first. Each call leaves here what compression lost on this rank, and the next sends it
  // along.
  std::optional<Tensor> residual;
};

}  // namespace plait
