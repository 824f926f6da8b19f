// Lets Plait have the GPU memory that PyTorch's allocator merely keeps.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/Logging.h>

#include "plait/accelerator.h"

namespace plait {

// Call it once PyTorch has begun to use CUDA.
inline void ShareGpuCache() {
  OnGpuShortage([] {
    try {
      c10::getDeviceAllocator(c10::kCUDA)->emptyCache();
    } catch (const std::exception& error) {
      LOG(WARNING) << "PyTorch cannot empty its cache of GPU memory: " << error.what();
    }
  });
}

}  // namespace plait
