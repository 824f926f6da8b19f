// Copying between a strided tensor and row-major memory.
#pragma once

#include <cstddef>

#include "plait/tensor.h"

namespace plait {

void Pack(const Tensor& tensor, std::byte* packed);

// Writes the tensor's elements and nothing between them.
void Unpack(const std::byte* packed, const Tensor& tensor);

// The same for the `bytes` that follow the `first` of the row-major form.
void Pack(const Tensor& tensor, std::size_t first, std::size_t bytes, std::byte* packed);
void Unpack(const std::byte* packed, const Tensor& tensor, std::size_t first, std::size_t bytes);

// From the first byte of the tensor's memory to the last. It must have elements.
std::span<const std::byte> Extent(const Tensor& tensor);

// Whether two of the tensor's elements share a byte, as in a broadcast view.
bool OverlapsItself(const Tensor& tensor);

// The places in the list of two tensors that share a byte, if any do. None may overlap itself.
std::optional<std::pair<std::size_t, std::size_t>> FindOverlap(std::span<const Tensor> tensors);

}  // namespace plait
