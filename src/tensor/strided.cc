#include "tensor/strided.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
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
    if (axes == 0) return visit(start);
    const std::int64_t size = shape[axis];
    const std::int64_t stride = strides[axis];
    if (axis + 1 == axes) {
      for (std::int64_t i = 0; i < size; ++i) visit(start + i * stride);
    } else {
      for (std::int64_t i = 0; i < size; ++i) ForEach(start + i * stride, visit, axis + 1);
    }
  }

  const Dims& shape;
  const Dims& strides;
  std::size_t axes;
  std::size_t bytes;
};

// Calls `copy(run, size)`, with a size that the compiler knows where it is that of an element.
template <typename Copy>
void CopyRuns(const Tensor& tensor, Copy copy) {
  const Runs runs(tensor);
  const auto with_size = [&](auto size) {
    auto visit = [&](std::byte* run) { copy(run, size); };
    runs.ForEach(tensor.data(), visit);
  };
  switch (runs.bytes) {
    case 0:
      return;
    case 1:
      return with_size(std::integral_constant<std::size_t, 1>());
    case 2:
      return with_size(std::integral_constant<std::size_t, 2>());
    case 4:
      return with_size(std::integral_constant<std::size_t, 4>());
    case 8:
      return with_size(std::integral_constant<std::size_t, 8>());
    default:
      return with_size(runs.bytes);
  }
}

}  // namespace

void Pack(const Tensor& tensor, std::byte* packed) {
  CopyRuns(tensor, [&](const std::byte* run, auto size) {
    std::memcpy(packed, run, size);
    packed += size;
  });
}

void Unpack(const std::byte* packed, const Tensor& tensor) {
  CopyRuns(tensor, [&](std::byte* run, auto size) {
    std::memcpy(run, packed, size);
    packed += size;
  });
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
