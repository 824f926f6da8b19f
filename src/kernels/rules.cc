#include "kernels/rules.h"

#include <algorithm>

#include "base/wording.h"

namespace plait::kernels {
namespace {

// The bytes of the smallest real type that holds every value, or comes nearest.
std::size_t RealBytes(DType dtype) {
  if (IsExact(dtype)) return std::min<std::size_t>(2 * SizeOf(dtype), 8);
  return IsComplex(dtype) ? SizeOf(dtype) / 2 : SizeOf(dtype);
}

}  // namespace

DType Promote(DType a, DType b) {
  if (a > b) std::swap(a, b);
  if (a == b || a == DType::kBool) return b;
  if (IsExact(b)) {
    if (IsUnsigned(a) == IsUnsigned(b)) return b;
    if (b == DType::kUInt64) return DType::kFloat64;
    const int wider_than_b = static_cast<int>(b) - static_cast<int>(DType::kUInt8) + 1;
    return std::max(a, static_cast<DType>(static_cast<int>(DType::kInt8) + wider_than_b));
  }
  const std::size_t bytes = std::max(RealBytes(a), RealBytes(b));
  if (IsComplex(b)) return bytes == 8 ? DType::kComplex128 : DType::kComplex64;
  if (bytes == 2 && IsExact(a)) return b;
  return bytes == 8 ? DType::kFloat64 : DType::kFloat32;
}

Status Unsupported(DType dtype) { return Invalid("it is not defined for {}", Name(dtype)); }

Result<std::optional<Dims>> Broadcast(const std::optional<Dims>& a, const std::optional<Dims>& b) {
  if (!a || !b) return std::optional<Dims>();
  if (b->empty() || *a == *b) return a;
  Dims shape;
  for (std::size_t left = std::max(a->size(), b->size()); left > 0; --left) {
    const std::int64_t x = left > a->size() ? 1 : (*a)[a->size() - left];
    const std::int64_t y = left > b->size() ? 1 : (*b)[b->size() - left];
    if (x != y && x != 1 && y != 1) {
      return Invalid("the shapes {} and {} do not broadcast", a->ToString(), b->ToString());
    }
    shape.push_back(x == 1 ? y : x);
  }
  return std::optional(shape);
}

Ints BroadcastStrides(const Dims& shape, const Dims& wider) {
  Ints strides(wider.size());
  std::uint64_t stride = 1;  // It can wrap only in an empty tensor, which is never read.
  for (std::size_t back = 1; back <= shape.size(); ++back) {
    const std::int64_t size = shape[shape.size() - back];
    strides[wider.size() - back] = size == 1 ? 0 : static_cast<std::int64_t>(stride);
    stride *= size;
  }
  return strides;
}

Result<std::size_t> Axis(std::int64_t axis, const Dims& shape) {
  const auto axes = static_cast<std::int64_t>(shape.size());
  if (axis < -axes || axis >= axes) {
    return Invalid("the shape {} has no axis {}", shape.ToString(), axis);
  }
  return static_cast<std::size_t>(axis < 0 ? axis + axes : axis);
}

Dims Axes(const Dims& shape, std::size_t first, std::size_t last) {
  return std::span(shape.begin() + first, last - first);
}

std::size_t Product(const Dims& shape, std::size_t first, std::size_t last) {
  std::size_t product = 1;
  for (std::size_t axis = first; axis < last; ++axis) product *= shape[axis];
  return product;
}

}  // namespace plait::kernels
