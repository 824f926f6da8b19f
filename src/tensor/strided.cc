#include "tensor/strided.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

namespace plait {
namespace {

// A tensor as runs of adjacent bytes, laid out by the axes before `axes`.
struct Runs {
  explicit Runs(const Tensor& tensor)
      : shape(tensor.shape()),
        strides(tensor.byte_strides()),
        axes(strides.size()),
        bytes(tensor.contiguous() ? tensor.bytes() : SizeOf(tensor.dtype())) {
    while (axes > 0 &&
           (shape[axes - 1] == 1 || strides[axes - 1] == static_cast<std::int64_t>(bytes))) {
      bytes *= static_cast<std::size_t>(shape[--axes]);
    }
  }

  template <typename Visit>
  void ForEach(std::byte* start, Visit& visit, std::size_t axis = 0) const {
    if (axis == axes) return visit(start);
    const std::int64_t size = shape[axis];
    const std::int64_t stride = strides[axis];
    if (axis + 1 == axes) {
      for (std::int64_t i = 0; i < size; ++i) visit(start + i * stride);
    } else {
      for (std::int64_t i = 0; i < size; ++i) ForEach(start + i * stride, visit, axis + 1);
    }
  }

  // Visits those from `first` to before `end`, of the `total` that lie along `axis` and later ones.
  template <typename Visit>
  void ForSome(std::byte* start, Visit& visit, std::int64_t first, std::int64_t end,
               std::int64_t total, std::size_t axis = 0) const {
    if (first >= end) return;
    if (end - first == total) return ForEach(start, visit, axis);
    const std::int64_t stride = strides[axis];
    if (axis + 1 == axes) {
      for (std::int64_t i = first; i < end; ++i) visit(start + i * stride);
      return;
    }
    const std::int64_t each = total / shape[axis];
    for (std::int64_t i = first / each; i * each < end; ++i) {
      ForSome(start + i * stride, visit, std::max<std::int64_t>(first - i * each, 0),
              std::min(end - i * each, each), each, axis + 1);
    }
  }

  const Dims& shape;
  const Dims& strides;
  std::size_t axes;
  std::size_t bytes;
};

// Calls `copy(memory, size)` for each stretch of the range, with a size that the compiler knows
// where it is that of an element.
template <typename Copy>
void CopyRuns(const Tensor& tensor, std::size_t first, std::size_t bytes, Copy copy) {
  if (bytes == 0) return;
  const Runs runs(tensor);
  const auto total = static_cast<std::int64_t>(tensor.bytes() / runs.bytes);
  auto next = static_cast<std::int64_t>(first / runs.bytes);
  const auto copy_runs = [&](std::size_t count, std::size_t skip, auto size) {
    auto visit = [&](std::byte* run) { copy(run + skip, size); };
    const std::int64_t begin = std::exchange(next, next + static_cast<std::int64_t>(count));
    runs.ForSome(tensor.data(), visit, begin, next, total);
    bytes -= count * size;
  };
  if (const std::size_t skip = first % runs.bytes; skip > 0)
    copy_runs(1, skip, std::min(bytes, runs.bytes - skip));
  const std::size_t whole = bytes / runs.bytes;
  switch (runs.bytes) {
    case 1:
      copy_runs(whole, 0, std::integral_constant<std::size_t, 1>());
      break;
    case 2:
      copy_runs(whole, 0, std::integral_constant<std::size_t, 2>());
      break;
    case 4:
      copy_runs(whole, 0, std::integral_constant<std::size_t, 4>());
      break;
    case 8:
      copy_runs(whole, 0, std::integral_constant<std::size_t, 8>());
      break;
    default:
      copy_runs(whole, 0, runs.bytes);
  }
  if (bytes > 0) copy_runs(1, 0, bytes);
}

}  // namespace

void Pack(const Tensor& tensor, std::byte* packed) { Pack(tensor, 0, tensor.bytes(), packed); }

void Unpack(const std::byte* packed, const Tensor& tensor) {
  Unpack(packed, tensor, 0, tensor.bytes());
}

void Pack(const Tensor& tensor, std::size_t first, std::size_t bytes, std::byte* packed) {
  CopyRuns(tensor, first, bytes, [&](const std::byte* run, auto size) {
    std::memcpy(packed, run, size);
    packed += size;
  });
}

void Unpack(const std::byte* packed, const Tensor& tensor, std::size_t first, std::size_t bytes) {
  CopyRuns(tensor, first, bytes, [&](std::byte* run, auto size) {
    std::memcpy(run, packed, size);
    packed += size;
  });
}

std::span<const std::byte> Extent(const Tensor& tensor) {
  if (tensor.contiguous()) return {tensor.data(), tensor.bytes()};
  const std::byte* begin = tensor.data();
  const std::byte* end = begin + SizeOf(tensor.dtype());
  for (std::size_t axis = 0; axis < tensor.shape().size(); ++axis) {
    const std::int64_t reach = (tensor.shape()[axis] - 1) * tensor.byte_strides()[axis];
    (reach < 0 ? begin : end) += reach;
  }
  return {begin, end};
}

bool OverlapsItself(const Tensor& tensor) {
  if (tensor.contiguous()) return false;
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;  // Stride and size.
  for (std::size_t axis = 0; axis < tensor.shape().size(); ++axis) {
    if (tensor.shape()[axis] == 1) continue;
    if (tensor.byte_strides()[axis] == 0) return true;
    axes.emplace_back(std::abs(tensor.byte_strides()[axis]), tensor.shape()[axis]);
  }
  // In every slice and transpose, each axis steps over all that the finer ones span.
  std::ranges::sort(axes);
  auto span = static_cast<std::int64_t>(SizeOf(tensor.dtype()));
  bool nested = true;
  for (const auto& [stride, size] : axes) {
    nested &= stride >= span;
    span += stride * (size - 1);
  }
  if (nested) return false;
  if (static_cast<std::size_t>(span) < tensor.bytes()) return true;

  // Axes interleave, which only hand-made strides do: compare the runs themselves.
  const Runs runs(tensor);
  std::vector<const std::byte*> starts;
  auto collect = [&](const std::byte* run) { starts.push_back(run); };
  runs.ForEach(tensor.data(), collect);
  std::ranges::sort(starts);
  return std::ranges::adjacent_find(starts, [&](const std::byte* a, const std::byte* b) {
           return a + runs.bytes > b;
         }) != starts.end();
}

}  // namespace plait
