// A collective call: what the caller passed, and the signature on which all ranks must agree.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>

#include "plait/call_options.h"
#include "plait/tensor.h"

namespace plait {

// The numbers cross the wire, so new ones go at the end.
enum class Collective : std::uint8_t {
  kRefused,  // Stands in for a call that was invalid.
  kBarrier,
  kAllReduce,
  kBroadcast,
  kAllGather,
};

std::string_view Name(Collective kind);

struct Signature {
  using Words = std::array<std::uint64_t, 3>;
  Words words() const { return std::bit_cast<Words>(*this); }
  bool operator==(const Signature& other) const {
    const Words a = words();
    const Words b = other.words();
    return ((a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2])) == 0;
  }

  std::uint64_t count = 0;  // Elements of one rank's part.
  // A hash of what has no fixed size: subdivisions, an opaque type's name, a keyed call's shape.
  std::uint64_t detail = 0;
  std::int32_t root = 0;
  Collective kind = Collective::kRefused;
  DType dtype = DType::kBytes;
  ReduceOp op = ReduceOp::kSum;
  Algorithm algorithm = Algorithm::kAuto;  // As asked for.
};

// Refers to its caller's arguments.
struct Call {
  // The tensor whose type and size describe the call, if it has any.
  const Tensor* subject() const { return input != nullptr ? input : output; }

  Collective kind = Collective::kRefused;
  const Tensor* input = nullptr;   // Null if this rank only receives.
  const Tensor* output = nullptr;  // Null if it only sends; the same as input for a call in place.
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  const CallOptions* options = nullptr;
  std::size_t signatures_sent = 0;  // By Express, to the first peers of the exchange.
};

inline bool Subdivided(const CallOptions& options) {
  return options.subdivisions != 0 || !options.subdivision_offsets.empty();
}

// Checks what one rank can check alone.
Status Validate(const Call& call, int group_size);

// Both need a valid call.
Signature Sign(const Call& call);
std::string Describe(const Call& call);  // "all_reduce of 8 float32 with sum"

}  // namespace plait
