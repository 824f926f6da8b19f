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

// Of addresses, with the tensor that they belong to.
struct Stretch {
  auto operator<=>(const Stretch&) const = default;

  std::uintptr_t begin;
  std::uintptr_t end;
  const Tensor* tensor;
};

// Of the tensor with only those axes whose strides are no multiple of `period`; or all, if it is 0.
Stretch StretchOf(const Tensor& tensor, std::int64_t period = 0) {
  const auto data = reinterpret_cast<std::uintptr_t>(tensor.data());
  if (tensor.contiguous()) return {data, data + tensor.bytes(), &tensor};
  Stretch stretch = {data, data + SizeOf(tensor.dtype()), &tensor};
  for (std::size_t axis = 0; axis < tensor.shape().size(); ++axis) {
    const std::int64_t stride = tensor.byte_strides()[axis];
    if (period != 0 && stride % period == 0) continue;
    (stride < 0 ? stretch.begin : stretch.end) += (tensor.shape()[axis] - 1) * stride;
  }
  return stretch;
}

// The first, after sorting, that reaches into the next; or the end.
auto FirstClash(std::vector<Stretch>& stretches) {
  std::ranges::sort(stretches);
  return std::ranges::adjacent_find(
      stretches, [](const Stretch& a, const Stretch& b) { return a.end > b.begin; });
}

// Whether each keeps to its own part of every `period` bytes, as the columns of a matrix do.
bool TakeTurns(std::span<const Stretch> extents, std::int64_t period) {
  if (period == 0) return false;
  const auto length = static_cast<std::uintptr_t>(period);
  std::vector<Stretch> turns;
  for (const Stretch& extent : extents) {
    const Stretch one = StretchOf(*extent.tensor, period);
    const std::uintptr_t begin = one.begin % length;
    turns.push_back({begin, begin + (one.end - one.begin), extent.tensor});
  }
  return FirstClash(turns) == turns.end() && turns.back().end <= turns.front().begin + length;
}

// For tensors whose extents intersect.
std::optional<std::pair<const Tensor*, const Tensor*>> OverlapAmong(
    std::span<const Stretch> extents) {
  for (const std::int64_t stride : extents[0].tensor->byte_strides()) {
    if (TakeTurns(extents, std::abs(stride))) return std::nullopt;
  }
  // The first byte of an extent is the tensor's own.
  if (extents[0].begin == extents[1].begin) return std::pair(extents[0].tensor, extents[1].tensor);
  std::vector<Stretch> all;
  for (const Stretch& extent : extents) {
    const Runs runs(*extent.tensor);
    auto collect = [&](const std::byte* run) {
      const auto begin = reinterpret_cast<std::uintptr_t>(run);
      all.push_back({begin, begin + runs.bytes, extent.tensor});
    };
    runs.ForEach(extent.tensor->data(), collect);
  }
  const auto clash = FirstClash(all);
  if (clash == all.end()) return std::nullopt;
  return std::pair(clash[0].tensor, clash[1].tensor);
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
  const Stretch all = StretchOf(tensor);
  return {tensor.data() - (reinterpret_cast<std::uintptr_t>(tensor.data()) - all.begin),
          all.end - all.begin};
}

std::optional<std::pair<std::size_t, std::size_t>> FindOverlap(std::span<const Tensor> tensors) {
  std::vector<Stretch> extents;
  for (const Tensor& tensor : tensors) {
    if (tensor.count() > 0) extents.push_back(StretchOf(tensor));
  }
  std::ranges::sort(extents);
  for (auto first = extents.begin(), end = first; first != extents.end(); first = end) {
    std::uintptr_t reach = first->end;
    for (++end; end != extents.end() && end->begin < reach; ++end)
      reach = std::max(reach, end->end);
    if (end - first == 1) continue;
    if (const auto pair = OverlapAmong({first, end})) {
      const auto [lower, higher] = std::minmax(pair->first, pair->second);
      return std::pair<std::size_t, std::size_t>(lower - tensors.data(), higher - tensors.data());
    }
  }
  return std::nullopt;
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
