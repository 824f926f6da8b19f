// NumPy's rules for types, broadcasting and axes.
#pragma once

#include <optional>
#include <vector>

#include "plait/kernel.h"
#include "tensor/reduce.h"

namespace plait::kernels {

constexpr bool IsUnsigned(DType dtype) { return dtype >= DType::kUInt8 && dtype <= DType::kUInt64; }
constexpr bool IsComplex(DType dtype) { return dtype >= DType::kComplex64; }
constexpr bool IsExact(DType dtype) { return dtype <= DType::kUInt64; }  // Bool or an integer.

// 0 for bool, 1 for integers, 2 for reals and 3 for complex numbers.
constexpr int KindOf(DType dtype) {
  if (IsExact(dtype)) return dtype == DType::kBool ? 0 : 1;
  return IsComplex(dtype) ? 3 : 2;
}

// The smallest type that holds both. bfloat16 counts like float16, and the two give float32.
DType Promote(DType a, DType b);

// Half types are computed in float32.
constexpr DType Working(DType dtype) { return IsHalf(dtype) ? DType::kFloat32 : dtype; }

Status Unsupported(DType dtype);

// Unknown if either is.
Result<std::optional<Dims>> Broadcast(const std::optional<Dims>& a, const std::optional<Dims>& b);

// In elements, for reading a row-major `shape` as the `wider` one that it broadcasts to.
Ints BroadcastStrides(const Dims& shape, const Dims& wider);

// A negative axis counts from the end.
Result<std::size_t> Axis(std::int64_t axis, const Dims& shape);

// The sizes of the axes from `first` to before `last`, and their product.
Dims Axes(const Dims& shape, std::size_t first, std::size_t last);
std::size_t Product(const Dims& shape, std::size_t first, std::size_t last);

}  // namespace plait::kernels
