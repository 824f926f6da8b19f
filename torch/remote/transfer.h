// Moving tensors to workers, between them, and back.
#pragma once

#include "storage.h"

namespace plait::remote {

// The same elements with no gaps between them. That is the tensor itself, if it is local and has
// none.
at::Tensor Pack(const at::Tensor& tensor);
// Of a local tensor that is packed.
Tensor BytesOf(const at::Tensor& tensor);

// A local copy. It waits.
at::Tensor Fetch(const at::Tensor& tensor);

// The kernels of copy_ and _to_copy.
void Copy(const at::Tensor& target, const at::Tensor& source);
at::Tensor CopyTo(const at::Tensor& source, c10::Device device);

// Like Copy from a local tensor, but it waits instead of copying that.
void Load(const at::Tensor& target, const at::Tensor& source);

}  // namespace plait::remote
