// PyTorch's tensors and operators in Plait's terms.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <climits>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "plait/future.h"
#include "plait/tensor.h"

namespace plait::c10d_adapter {

// All of these throw StatusError for what Plait cannot take.

[[noreturn]] void ThrowInvalid(std::string message);

// Shares the memory. With `keep`, it also keeps it alive. A call that is given a CUDA tensor
// follows what is on the current stream of that tensor's device.
Tensor View(const at::Tensor& tensor, bool keep);

// Collectives take a list that has one tensor for each device of the process.
template <typename T>
T& Only(std::vector<T>& list) {
  if (list.size() != 1) ThrowInvalid(c10::str("expected a list of one, but it has ", list.size()));
  return list[0];
}

// PREMUL_SUM becomes a sum, of inputs that have gone through one of the next two.
ReduceOp Convert(const c10d::ReduceOp& op);
void Scale(at::Tensor& tensor, const c10d::ReduceOp& op);
at::Tensor Scaled(const at::Tensor& tensor, const c10d::ReduceOp& op);

// These two saturate.
inline int ToRank(std::int64_t rank) {
  return static_cast<int>(std::clamp<std::int64_t>(rank, INT_MIN, INT_MAX));
}
inline Duration ToDuration(std::chrono::milliseconds time) {
  return time < std::chrono::years(100) ? time : Duration::max();
}

}  // namespace plait::c10d_adapter
