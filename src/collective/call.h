// A call: what the caller passed, and the signature on which all ranks must agree.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "plait/call_options.h"
#include "plait/parts.h"

namespace plait {

// The numbers cross the wire, so new ones go at the end.
enum class Collective : std::uint8_t {
  kRefused,  // Stands in for a call that was invalid.
  kBarrier,
  kAllReduce,
  kBroadcast,
  kAllGather,
  kReduce,
  kReduceScatter,
  kGather,
  kScatter,
  kAllToAll,
  kSend,
  kRecv,
  kSkipped,  // Stands in for the call of a member whose value is dead. Then all skip it.
};

std::string_view Name(Collective kind);

constexpr bool Reduces(Collective kind) {
  return kind == Collective::kAllReduce || kind == Collective::kReduce ||
         kind == Collective::kReduceScatter;
}
constexpr bool HasRoot(Collective kind) {
  return kind == Collective::kBroadcast || kind == Collective::kReduce ||
         kind == Collective::kGather || kind == Collective::kScatter;
}
// Whether only the two ends of a flow know its size.
constexpr bool Pairwise(Collective kind) {
  return kind >= Collective::kGather && kind <= Collective::kAllToAll;
}
// Whether all who get anything from a rank in one step get the same.
constexpr bool SendsOnePayload(Collective kind) {
  return kind == Collective::kAllReduce || kind == Collective::kBroadcast ||
         kind == Collective::kAllGather;
}
constexpr bool IsTransfer(Collective kind) {
  return kind == Collective::kSend || kind == Collective::kRecv;
}

struct Signature {
  using Words = std::array<std::uint64_t, 3>;
  Words words() const { return std::bit_cast<Words>(*this); }
  bool operator==(const Signature& other) const {
    const Words a = words();
    const Words b = other.words();
    return ((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2])) == 0;
  }
  // The part that must be equal on all ranks.
  Signature Common() const {
    Signature common = *this;
    if (Pairwise(kind)) common.count = 0;
    return common;
  }

  // Elements, of all parts together. For a pairwise call it is a *balance* instead: a hash of each
  // flow that the rank sends, less one of each that it expects. Over all ranks these add up to zero
  // if the two ends of every flow agree.
  std::uint64_t count = 0;
  // A hash of what has no fixed size: uneven parts, subdivisions, the compression, an opaque
  // type's name, and a keyed call's shape.
  std::uint64_t detail = 0;
  std::int32_t root = 0;
  Collective kind = Collective::kRefused;
  DType dtype = DType::kBytes;
  ReduceOp op = ReduceOp::kSum;
  Algorithm algorithm = Algorithm::kAuto;  // As asked for.
};

// What a call reads or what it writes: nothing, one whole, or a part for each rank.
struct Side {
  static Side Of(const Tensor& whole) { return {{&whole, 1}, {}, 1, false}; }
  static Side Of(const Parts& parts, int ranks) {
    return {parts.tensors(), parts.counts(), static_cast<std::size_t>(ranks), parts.listed()};
  }

  explicit operator bool() const { return parts > 0; }
  std::size_t CountOf(std::size_t part) const {
    if (listed) return tensors[part].count();
    if (!counts.empty()) return counts[part];
    return parts == 1 ? tensors[0].count() : tensors[0].count() / parts;
  }
  std::vector<std::size_t> Counts() const;
  bool even() const;

  std::span<const Tensor> tensors;
  std::span<const std::size_t> counts;
  std::size_t parts = 0;
  bool listed = false;
};

// An all-reduce has no root. This one keeps Calls::Poll from matching a program's own.
inline constexpr int kPollRoot = -2;

// Refers to its caller's arguments.
struct Call {
  bool in_place() const { return input && input.tensors.data() == output.tensors.data(); }
  // The tensor whose type describes the call, if it has any. It is a whole one where there is one.
  const Tensor* subject() const {
    const Side& side = !input || (output && output.parts < input.parts) ? output : input;
    return side.tensors.empty() ? nullptr : side.tensors.data();
  }
  // Where its elements are, or null for host memory.
  Accelerator* accelerator() const {
    for (const Side* side : {&input, &output}) {
      for (const Tensor& tensor : side->tensors) {
        if (tensor.accelerator() != nullptr && tensor.count() > 0) return tensor.accelerator();
      }
    }
    return nullptr;
  }

  Collective kind = Collective::kRefused;
  Side input;
  Side output;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;  // For a transfer, the other rank.
  int tag = 0;
  const CallOptions* options = nullptr;
  bool same_shapes = false;         // Whatever the kind, all ranks must give one shape.
  std::size_t signatures_sent = 0;  // By a fast path, to the first peers of the exchange.
};

inline bool Subdivided(const CallOptions& options) {
  return options.subdivisions != 0 || !options.subdivision_offsets.empty();
}

inline bool Compressed(const CallOptions& options) {
  return options.compress != Compression::kNone;
}

// The rest need a valid call.

// The elements that `rank` sends to `peer` in a pairwise call, and those that it expects from it.
struct Flow {
  std::uint64_t sent = 0;
  std::uint64_t expected = 0;
};
Flow FlowWith(const Call& call, int rank, int peer);

Signature Sign(const Call& call, int rank, int size);
// Tells apart the calls of one signature that need different plans.
std::uint64_t HashOfParts(const Call& call);
std::string Describe(const Call& call);  // "all_reduce of 8 float32 with sum"

}  // namespace plait
