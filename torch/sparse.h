// The all-reduce of sparse COO tensors, as in the gradients of embeddings.
#pragma once

#include "call.h"

namespace plait::c10d_adapter {

// Gathers every rank's entries and sums them, in place. It always blocks, since the sizes of the
// entries have to arrive first.
void AllReduceSparse(TorchCall& call, const Group& group, at::Tensor& tensor, ReduceOp op);

}  // namespace plait::c10d_adapter
