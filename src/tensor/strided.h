// Copying between a strided tensor and row-major memory.
#pragma once

#include <cstddef>

#include "plait/tensor.h"

namespace plait {

void Pack(const Tensor& tensor, std::byte* packed);

// Writes the tensor's elements and nothing between them.
void Unpack(const std::byte* packed, const Tensor& tensor);

// Whether two of the tensor's elements share a byte, as in a broadcast view.
bool OverlapsItself(const Tensor& tensor);

}  // namespace plait
