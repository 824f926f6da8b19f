// Issuing one of PyTorch's ops to a worker.
#pragma once

#include "traits.h"

namespace plait::remote {

// A boxed kernel: it replaces the arguments on the stack with the results. It waits for the worker
// only if those cannot be foreseen.
void RunOp(const c10::OperatorHandle& op, const Traits& traits, torch::jit::Stack& stack);

}  // namespace plait::remote
