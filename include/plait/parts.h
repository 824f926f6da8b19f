// The side of a collective that has one part for each rank.
#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "plait/tensor.h"

namespace plait {

// Parts are in rank order, and may be uneven or empty.
class Parts {
 public:
  // For a rank that has no such side, like one that is not the root of a gather.
  Parts() = default;
  // One tensor, cut into equal parts in row-major order.
  Parts(Tensor whole) : whole_(std::move(whole)) {}
  // One tensor, cut into parts of `counts` elements.
  Parts(Tensor whole, std::vector<std::size_t> counts)
      : whole_(std::move(whole)), counts_(std::move(counts)) {}
  // A tensor for each part.
  Parts(std::vector<Tensor> list) : list_(std::move(list)), listed_(true) {}

  bool listed() const { return listed_; }
  std::span<const Tensor> tensors() const { return listed_ ? list_ : std::span(&whole_, 1); }
  std::span<const std::size_t> counts() const { return counts_; }

 private:
  Tensor whole_;
  std::vector<std::size_t> counts_;
  std::vector<Tensor> list_;
  bool listed_ = false;
};

}  // namespace plait
