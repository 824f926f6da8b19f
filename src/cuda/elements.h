// How a kernel loads, merges and stores each element type. The results are the bits of
// tensor/reduce.h. All of it compiles for the host too, where the tests compare the two.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "plait/dtype.h"

#define PLAIT_ANYWHERE __host__ __device__ __forceinline__

namespace plait::cuda {

template <typename T>
PLAIT_ANYWHERE bool IsNaN(T x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

template <typename T>
struct Plain {
  using Stored = T;
  using Lane = T;
  static PLAIT_ANYWHERE T Load(T x) { return x; }
  static PLAIT_ANYWHERE T Store(T x) {
    if constexpr (std::is_floating_point_v<T>) {
      if (IsNaN(x)) return std::numeric_limits<T>::quiet_NaN();
    }
    return x;
  }
};

// Any byte but zero is true, and comes out as 1.
struct Boolean : Plain<std::uint8_t> {
  static PLAIT_ANYWHERE Lane Load(Stored x) { return x != 0 ? 1 : 0; }
};

struct Float16 {
  using Stored = std::uint16_t;
  using Lane = float;
  static PLAIT_ANYWHERE float Load(Stored x) { return __half2float(__half_raw{x}); }
  static PLAIT_ANYWHERE Stored Store(float x) {
    return IsNaN(x) ? 0x7e00 : static_cast<__half_raw>(__float2half_rn(x)).x;
  }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  using Lane = float;
  static PLAIT_ANYWHERE float Load(Stored x) { return __bfloat162float(__nv_bfloat16_raw{x}); }
  static PLAIT_ANYWHERE Stored Store(float x) {
    return IsNaN(x) ? 0x7fc0 : static_cast<__nv_bfloat16_raw>(__float2bfloat16_rn(x)).x;
  }
};

// For sums, which could leave float32's range on the way.
struct ScaledBFloat16 : BFloat16 {
  static PLAIT_ANYWHERE float Load(Stored x) { return BFloat16::Load(x) * 0x1p-16F; }
  static PLAIT_ANYWHERE Stored Store(float x) { return BFloat16::Store(x * 0x1p16F); }
};

// Only for products. Sums treat the two parts as elements of their own.
template <typename T>
struct Complex {
  using Stored = Complex;
  using Lane = Complex;
  static PLAIT_ANYWHERE Complex Load(Complex x) { return x; }
  static PLAIT_ANYWHERE Complex Store(Complex x) {
    return {Plain<T>::Store(x.real), Plain<T>::Store(x.imaginary)};
  }
  PLAIT_ANYWHERE Complex operator*(Complex b) const {
    return {real * b.real - imaginary * b.imaginary, real * b.imaginary + imaginary * b.real};
  }

  T real;
  T imaginary;
};

// Integers wrap, which only unsigned ones of at least an int's width are defined to.
template <typename T>
PLAIT_ANYWHERE auto Wrapping(T x) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>>(x);
  } else {
    return x;
  }
}

template <ReduceOp kOp, typename T>
PLAIT_ANYWHERE T Merge(T a, T b) {
  if constexpr (kOp == ReduceOp::kSum || kOp == ReduceOp::kMean) {
    return static_cast<T>(Wrapping(a) + Wrapping(b));
  } else if constexpr (kOp == ReduceOp::kProd) {
    return static_cast<T>(Wrapping(a) * Wrapping(b));
  } else if constexpr (kOp == ReduceOp::kBitAnd) {
    return a & b;
  } else if constexpr (kOp == ReduceOp::kBitOr) {
    return a | b;
  } else if constexpr (kOp == ReduceOp::kBitXor) {
    return a ^ b;
  } else {
    // A NaN in `a` fails the comparison, and stays.
    return (kOp == ReduceOp::kMin ? b < a : a < b) || IsNaN(b) ? b : a;
  }
}

// The divisor is never narrowed.
template <typename T>
PLAIT_ANYWHERE T Divide(T sum, int divisor) {
  using Wide = std::conditional_t<sizeof(T) < sizeof(int), int, T>;
  return static_cast<T>(static_cast<Wide>(sum) / static_cast<Wide>(divisor));
}

}  // namespace plait::cuda
