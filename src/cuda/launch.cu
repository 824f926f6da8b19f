#include <vector>

#include "cuda/kernels.h"
#include "cuda/launch.h"

namespace plait::cuda {
namespace {

constexpr unsigned kThreadsPerBlock = 256;
constexpr std::size_t kMostBlocks = 1 << 30;

// As a grid constant, the kernel's arrays are read where they are instead of being copied.
template <typename Kernel>
__global__ void __launch_bounds__(kThreadsPerBlock)
    RunThreads(const __grid_constant__ Kernel kernel, std::size_t threads) {
  const std::size_t grid = std::size_t{gridDim.x} * kThreadsPerBlock;
  for (std::size_t i = std::size_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x; i < threads;
       i += grid) {
    kernel(i);
  }
}

std::vector<const void*>& AllKernels() {
  static auto* const all = new std::vector<const void*>;
  return *all;
}

// Every kernel that can be launched enters the list as the library is loaded.
template <typename Kernel>
const void* const kListed =
    AllKernels().emplace_back(reinterpret_cast<const void*>(RunThreads<Kernel>));

template <typename Command>
cudaError_t LaunchChosen(const Command& command, cudaStream_t stream) {
  cudaError_t error = cudaSuccess;
  Choose(command, [&]<typename Kernel>(Kernel kernel, std::size_t threads) {
    if (threads == 0) return;
    const std::size_t blocks = std::min((threads - 1) / kThreadsPerBlock + 1, kMostBlocks);
    void* arguments[] = {&kernel, &threads};
    error = cudaLaunchKernel(kListed<Kernel>, static_cast<unsigned>(blocks), kThreadsPerBlock,
                             arguments, 0, stream);
  });
  return error;
}

}  // namespace

cudaError_t LoadKernels() {
  for (const void* kernel : AllKernels()) {
    cudaFuncAttributes unused;
    if (const cudaError_t error = cudaFuncGetAttributes(&unused, kernel)) return error;
  }
  return cudaSuccess;
}

cudaError_t Launch(const command::Reduce& reduce, cudaStream_t stream) {
  return LaunchChosen(reduce, stream);
}

cudaError_t Launch(const command::Convert& convert, cudaStream_t stream) {
  return LaunchChosen(convert, stream);
}

cudaError_t Launch(const command::Repack& repack, cudaStream_t stream) {
  return LaunchChosen(repack, stream);
}

}  // namespace plait::cuda
