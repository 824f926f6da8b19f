#include "kernels/gemm.h"

#include <algorithm>
#include <array>

#include "base/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace plait::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// A *tile* of the output, kRows by two vectors, stays in registers. A *panel* of `a`, kRows by
// kDepth, stays in the first cache, and a *block* of `b`, kDepth by kBlockBytes, in the second.
constexpr std::size_t kRows = 6;
constexpr std::size_t kDepth = 256;
constexpr std::size_t kBlockBytes = 1024;
constexpr std::size_t kWidestVector = 64;

template <typename T>
using Vectors = hn::CappedTag<T, kWidestVector / sizeof(T)>;

// `strip` is two vectors wide. The rows of `out` lie `stride` apart.
template <typename T>
HWY_NOINLINE void AddTile(const T* panel, const T* strip, std::size_t depth, T* out,
                          std::size_t stride) {
  const Vectors<T> d;
  const std::size_t lanes = hn::Lanes(d);
  // Vectors may have no size, and so cannot make an array.
  auto l0 = hn::Zero(d), l1 = l0, l2 = l0, l3 = l0, l4 = l0, l5 = l0;  // NOLINT
  auto r0 = l0, r1 = l0, r2 = l0, r3 = l0, r4 = l0, r5 = l0;           // NOLINT
#define PLAIT_EACH_ROW(X) X(0) X(1) X(2) X(3) X(4) X(5)
#define PLAIT_FETCH(row) __builtin_prefetch(out + (row) * stride + 2 * lanes - 1);
  PLAIT_EACH_ROW(PLAIT_FETCH)
#pragma GCC unroll 4
  for (std::size_t k = 0; k < depth; ++k, strip += 2 * lanes) {
    const auto left = hn::LoadU(d, strip);
    const auto right = hn::LoadU(d, strip + lanes);
#define PLAIT_MULTIPLY(row)                                       \
  const auto factor##row = hn::Set(d, panel[(row) * kDepth + k]); \
  l##row = hn::MulAdd(factor##row, left, l##row);                 \
  r##row = hn::MulAdd(factor##row, right, r##row);
    PLAIT_EACH_ROW(PLAIT_MULTIPLY)
  }
#define PLAIT_ADD(row)                                                    \
  hn::StoreU(hn::Add(hn::LoadU(d, out), l##row), d, out);                 \
  hn::StoreU(hn::Add(hn::LoadU(d, out + lanes), r##row), d, out + lanes); \
  out += (row) + 1 < kRows ? stride : 0;
  PLAIT_EACH_ROW(PLAIT_ADD)
#undef PLAIT_ADD
#undef PLAIT_MULTIPLY
#undef PLAIT_FETCH
#undef PLAIT_EACH_ROW
}

// Copies `rows` by `columns`, and fills each row up to `width` with zeros.
template <typename T>
HWY_INLINE void CopyRows(const T* from, std::size_t from_stride, T* to, std::size_t to_stride,
                         std::size_t rows, std::size_t columns, std::size_t width) {
  const Vectors<T> d;
  for (std::size_t row = 0; row < rows; ++row) {
    const T* source = from + row * from_stride;
    T* target = to + row * to_stride;
    std::size_t i = 0;
    for (; i + hn::Lanes(d) <= columns; i += hn::Lanes(d))
      hn::StoreU(hn::LoadU(d, source + i), d, target + i);
    for (; i < width; ++i) target[i] = i < columns ? source[i] : T{};
  }
}

// Adds the product of `rows` of a panel and `columns` of a block.
template <typename T>
void AddRowOfTiles(const T* panel, const T* block, const GemmShape& part, T* out,
                   std::size_t stride) {
  const std::size_t width = 2 * hn::Lanes(Vectors<T>());
  for (std::size_t at = 0; at < part.columns; at += width) {
    const T* strip = block + at * part.depth;
    const std::size_t columns = std::min(width, part.columns - at);
    if (part.rows == kRows && columns == width) {
      AddTile(panel, strip, part.depth, out + at, stride);
      continue;
    }
    std::array<T, kRows * 2 * kWidestVector / sizeof(T)> tile = {};
    CopyRows(out + at, stride, tile.data(), width, part.rows, columns, columns);
    AddTile(panel, strip, part.depth, tile.data(), width);
    CopyRows(tile.data(), width, out + at, stride, part.rows, columns, columns);
  }
}

template <typename T>
void Multiply(const GemmShape& shape, const T* a, const T* b, T* out) {
  constexpr std::size_t kColumns = kBlockBytes / sizeof(T);
  const std::size_t width = 2 * hn::Lanes(Vectors<T>());
  const std::size_t widest = std::min(kColumns, (shape.columns + width - 1) / width * width);
  Scratch memory;
  auto* block =
      reinterpret_cast<T*>(memory.Reserve(std::min(kDepth, shape.depth) * widest * sizeof(T)));
  alignas(kWidestVector) std::array<T, kRows * kDepth> panel = {};
  std::fill_n(out, shape.rows * shape.columns, T{});
  for (std::size_t column = 0; column < shape.columns; column += kColumns) {
    const std::size_t columns = std::min(kColumns, shape.columns - column);
    for (std::size_t k = 0; k < shape.depth; k += kDepth) {
      const std::size_t depth = std::min(kDepth, shape.depth - k);
      for (std::size_t at = 0; at < columns; at += width) {
        CopyRows(b + k * shape.columns + column + at, shape.columns, block + at * depth, width,
                 depth, std::min(width, columns - at), width);
      }
      for (std::size_t row = 0; row < shape.rows; row += kRows) {
        const std::size_t rows = std::min(kRows, shape.rows - row);
        CopyRows(a + row * shape.depth + k, shape.depth, panel.data(), kDepth, rows, depth, depth);
        AddRowOfTiles(panel.data(), block, {rows, depth, columns},
                      out + row * shape.columns + column, shape.columns);
      }
    }
  }
}

void MultiplyFloats(const GemmShape& shape, const float* a, const float* b, float* out) {
  Multiply(shape, a, b, out);
}

void MultiplyDoubles(const GemmShape& shape, const double* a, const double* b, double* out) {
  Multiply(shape, a, b, out);
}

}  // namespace
}  // namespace plait::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::kernels {

HWY_EXPORT(MultiplyFloats);
HWY_EXPORT(MultiplyDoubles);

void Gemm(const GemmShape& shape, const float* a, const float* b, float* out) {
  HWY_DYNAMIC_DISPATCH(MultiplyFloats)(shape, a, b, out);
}

void Gemm(const GemmShape& shape, const double* a, const double* b, double* out) {
  HWY_DYNAMIC_DISPATCH(MultiplyDoubles)(shape, a, b, out);
}

}  // namespace plait::kernels
#endif
