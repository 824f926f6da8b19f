#include "cuda/runtime.h"

#include <fmt/core.h>

namespace plait::cuda {
namespace {

// It comes through the runtime, so that nothing here links to the driver.
template <typename Function>
Function* FromDriver(const char* name) {
  void* found = nullptr;
  cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, nullptr);
  return reinterpret_cast<Function*>(found);
}

}  // namespace

Status Check(cudaError_t error, int gpu, std::string_view what) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();
  return {error == cudaErrorMemoryAllocation ? Code::kResourceExhausted : Code::kInternal,
          fmt::format("GPU {} cannot {}: {} ({})", gpu, what, cudaGetErrorString(error),
                      cudaGetErrorName(error))};
}

Result<int> Count() {
  int count = 0;
  int driver = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess && count > 0) return count;
  cudaGetLastError();
  cudaDriverGetVersion(&driver);
  const auto failure = [](std::string why) {
    return Status(Code::kFailedPrecondition, std::move(why));
  };
  if (driver == 0) return failure("there is no NVIDIA driver (libcuda.so.1)");
  if (error == cudaErrorInsufficientDriver) {
    return failure(
        fmt::format("the NVIDIA driver is for CUDA {}.{}, and Plait was built with CUDA {}",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000));
  }
  if (error == cudaSuccess || error == cudaErrorNoDevice) {
    return failure("the NVIDIA driver finds no GPU, or CUDA_VISIBLE_DEVICES hides them all");
  }
  return failure(fmt::format("CUDA cannot start: {}", cudaGetErrorString(error)));
}

OnGpu::OnGpu(int gpu) {
  static auto* const get = FromDriver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  restores_ = get != nullptr && get(&before_) == CUDA_SUCCESS;
  status_ = Check(cudaSetDevice(gpu), gpu, "be opened");
  if (status_.ok()) cudaThreadExchangeStreamCaptureMode(&mode_);
}

OnGpu::~OnGpu() {
  static auto* const set = FromDriver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  if (status_.ok()) cudaThreadExchangeStreamCaptureMode(&mode_);
  if (restores_ && set != nullptr) set(before_);
}

}  // namespace plait::cuda
