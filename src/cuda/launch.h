// Puts a command's kernel on a stream of the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "plait/accelerator.h"

namespace plait::cuda {

cudaError_t Launch(const command::Reduce& reduce, cudaStream_t stream);
cudaError_t Launch(const command::Convert& convert, cudaStream_t stream);
cudaError_t Launch(const command::Repack& repack, cudaStream_t stream);

}  // namespace plait::cuda
