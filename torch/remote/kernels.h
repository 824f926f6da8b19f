// Registering the device's kernels with PyTorch's dispatcher.
#pragma once

namespace plait::remote {

// Every op that has a kernel for the CPU gets one, which runs that on a worker. An op that is made
// of others is taken apart by PyTorch, just as it is for the CPU.
void RegisterKernels();

}  // namespace plait::remote
