// Tensors in memory that the ranks on one host map.
#pragma once

#include <ATen/core/Tensor.h>

namespace plait::c10d_adapter {

// Uninitialised. It stays in such memory when it is resized. A forked child has its own copy.
at::Tensor MappedTensor(std::int64_t size, at::ScalarType type);

}  // namespace plait::c10d_adapter
