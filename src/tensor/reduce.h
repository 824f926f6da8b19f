// Element-wise reductions in SIMD, dispatched at run time.
//
// A result depends only on the operands and their order: not on alignment, on the instruction set
// or on the caller's floating-point mode. Every NaN comes out as the one quiet positive NaN.
#pragma once

#include <cstddef>
#include <span>

#include "plait/dtype.h"

namespace plait {

constexpr bool IsInteger(DType dtype) { return dtype >= DType::kInt8 && dtype <= DType::kUInt64; }
constexpr bool IsHalf(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

constexpr bool Adds(ReduceOp op) { return op == ReduceOp::kSum || op == ReduceOp::kMean; }

struct Reduction {
  DType dtype;
  ReduceOp op;  // Supported by the type. kMean merges like kSum.
  // The final op: 1 for none. Integers truncate, and the divisor is never narrowed.
  int divisor = 1;
};

// out[i] = (operands[0][i] op operands[1][i] op ...) / divisor, from left to right. Half types
// accumulate in float32, where their sums cannot overflow, and round once, to nearest even.
// Integers wrap. `out` may be one of the operands, but must not overlap one in any other way.
void Reduce(const Reduction& reduction, std::span<const std::byte* const> operands, std::byte* out,
            std::size_t count);

// The instruction set that they use here, like "AVX2".
const char* SimdLevel();

// The type in which partial results lose nothing: float32 for half types, 64 bits for integers.
DType Widened(DType dtype);
// With a half type's wide values divided by 2^headroom, which for bfloat16 is exact up to 16.
void WidenScaled(DType dtype, const std::byte* narrow, std::byte* wide, std::size_t count,
                 int headroom);
void NarrowScaled(DType dtype, const std::byte* wide, std::byte* narrow, std::size_t count,
                  int headroom);

inline void Widen(DType dtype, const std::byte* narrow, std::byte* wide, std::size_t count) {
  WidenScaled(dtype, narrow, wide, count, 0);
}
inline void Narrow(DType dtype, const std::byte* wide, std::byte* narrow, std::size_t count) {
  NarrowScaled(dtype, wide, narrow, count, 0);
}

}  // namespace plait
