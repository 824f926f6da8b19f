// The all-reduce of sparse COO tensors, as in the gradients of embeddings.
#pragma once

#include <ATen/core/Tensor.h>

#include "session.h"

namespace plait::c10d_adapter {

// Gathers every rank's entries and sums them, in place.
//
// Only the exchange of their sizes has a place in the order of the group's calls. The entries
// follow from its callback, in calls with a key. A failure of those ends the group.
Future<> SumSparse(Session& session, const at::Tensor& tensor, Duration timeout);

}  // namespace plait::c10d_adapter
