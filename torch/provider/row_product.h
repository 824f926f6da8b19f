// The product of one row and a large float32 matrix, which is most of the work of generating text.
//
// It reads the matrix once, at the speed of memory. On some processors PyTorch's BLAS reaches half
// of that. The order of each sum is fixed, whatever the number of threads.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace plait::aten {

// Runs the op, and returns true, if it is an mm or an addmm of that kind on the CPU.
bool TryRowProduct(const c10::OperatorName& op, torch::jit::Stack& stack);

}  // namespace plait::aten
