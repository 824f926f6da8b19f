// CUDA's errors in Plait's terms, and a way to use a GPU that leaves the thread as it was.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string_view>

#include "plait/status.h"

namespace plait::cuda {

// "GPU 0 cannot `what`: ...", unless it is a success.
Status Check(cudaError_t error, int gpu, std::string_view what);

Result<int> Count();

// The current device belongs to the thread, and so to the program and to PyTorch as well. It is put
// back as a context: setting the old device would open one on GPU 0 in every process. Meanwhile the
// thread is exempt from the rules of a graph that the program may be capturing.
class OnGpu {
 public:
  explicit OnGpu(int gpu);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();

  const Status& status() const { return status_; }

 private:
  CUcontext before_ = nullptr;
  bool restores_ = false;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  Status status_;
};

}  // namespace plait::cuda
