// Puts a command's kernel on a stream of the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "plait/accelerator.h"

namespace plait::cuda {

// CUDA would load each kernel at its first launch, which may wait for all that runs on the GPU.
// Among that can be a kernel of NCCL's that waits for a peer, which in turn waits for this launch.
cudaError_t LoadKernels();

cudaError_t Launch(const command::Reduce& reduce, cudaStream_t stream);
cudaError_t Launch(const command::Convert& convert, cudaStream_t stream);
cudaError_t Launch(const command::Repack& repack, cudaStream_t stream);

}  // namespace plait::cuda
