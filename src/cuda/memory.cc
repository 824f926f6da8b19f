#include "cuda/memory.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "base/fd.h"
#include "tensor/gpus.h"

namespace plait::cuda {
namespace {

// What the pool keeps for later. The rest goes back to the GPU, where PyTorch may want it.
constexpr std::uint64_t kMostIdleBytes = 256 << 20;

// One of eight sizes between two powers of two, so that blocks can be used again.
std::size_t BlockSize(std::size_t bytes) {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(bytes) / 8, 512);
  return std::max(bytes, (bytes + step - 1) / step * step);
}

}  // namespace

Status Memory::Open() {
  fork_depth_ = fork_depth.load(std::memory_order_relaxed);
  int has_pools = 0;
  PLAIT_RETURN_IF_ERROR(
      Check(cudaDeviceGetAttribute(&has_pools, cudaDevAttrMemoryPoolsSupported, gpu_), gpu_,
            "be examined"));
  if (has_pools == 0) return {};
  cudaMemPoolProps properties = {};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = gpu_;
  std::uint64_t threshold = kMostIdleBytes;
  cudaError_t error = cudaMemPoolCreate(&pool_, &properties);
  if (error == cudaSuccess)
    error = cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &threshold);
  if (error == cudaSuccess) error = cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
  if (error == cudaSuccess) error = cudaEventCreateWithFlags(&allocated_, cudaEventDisableTiming);
  return Check(error, gpu_, "make a memory pool");
}

cudaError_t Memory::Take(void*& data, std::size_t bytes) {
  if (pool_ != nullptr) return cudaMallocFromPoolAsync(&data, bytes, pool_, stream_);
  MutexLock lock(mutex_);
  if (const auto block = blocks_.extract(BlockSize(bytes))) {
    data = block.mapped();
    return cudaSuccess;
  }
  lock.unlock();
  return cudaMalloc(&data, BlockSize(bytes));
}

void Memory::ReleaseBlocks() {
  MutexLock lock(mutex_);
  const auto idle = std::exchange(blocks_, {});
  lock.unlock();
  for (const auto& [size, data] : idle) cudaFree(data);
}

Result<std::shared_ptr<void>> Memory::Allocate(std::size_t bytes) {
  bytes = std::max<std::size_t>(bytes, 1);
  void* data = nullptr;
  cudaError_t error = Take(data, bytes);
  if (error == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    ReleaseBlocks();
    ReleaseCachedGpuMemory();
    error = Take(data, bytes);
  }
  if (error == cudaErrorMemoryAllocation) {
    std::size_t free = 0;
    std::size_t total = 0;
    cudaGetLastError();
    cudaMemGetInfo(&free, &total);
    return Status(
        Code::kResourceExhausted,
        fmt::format("GPU {} is out of memory: {} bytes are wanted, and {} of its {} are free", gpu_,
                    bytes, free, total));
  }
  PLAIT_RETURN_IF_ERROR(Check(error, gpu_, "allocate memory"));
  std::shared_ptr<void> memory(data, [this, bytes](void* own) { Free(own, bytes); });
  const MutexLock lock(mutex_);
  if (pool_ != nullptr) ++allocations_;
  return memory;
}

void Memory::Free(void* data, std::size_t bytes) {
  if (fork_depth_ != fork_depth.load(std::memory_order_relaxed)) return;
  if (pool_ == nullptr) {
    const MutexLock lock(mutex_);
    blocks_.emplace(BlockSize(bytes), data);
    return;
  }
  const OnGpu on(gpu_);
  cudaFreeAsync(data, stream_);
  MutexLock lock(mutex_);
  freed_ += bytes;
  if (freed_ < kMostIdleBytes) return;
  freed_ = 0;
  lock.unlock();
  // A pool shrinks only when a stream is synchronised, and this one has no work to wait for.
  cudaStreamSynchronize(stream_);
}

Result<std::shared_ptr<void>> Memory::AllocatePinned(std::size_t bytes) {
  const int order = std::bit_width(std::clamp<std::size_t>(bytes, 4096, std::size_t{1} << 62) - 1);
  void* data = nullptr;
  if (const MutexLock lock(mutex_); !pinned_[order].empty()) {
    data = pinned_[order].back();
    pinned_[order].pop_back();
  }
  if (data == nullptr) {
    PLAIT_RETURN_IF_ERROR(
        Check(cudaHostAlloc(&data, std::size_t{1} << order, cudaHostAllocPortable), gpu_,
              "pin host memory"));
  }
  return std::shared_ptr<void>(data, [this, order](void* own) {
    if (fork_depth_ != fork_depth.load(std::memory_order_relaxed)) return;
    const MutexLock lock(mutex_);
    pinned_[order].push_back(own);
  });
}

Status Memory::Precede(cudaStream_t stream, std::uint64_t& seen) {
  const MutexLock lock(mutex_);
  if (seen == allocations_) return {};
  cudaError_t error =
      recorded_ == allocations_ ? cudaSuccess : cudaEventRecord(allocated_, stream_);
  if (error == cudaSuccess) error = cudaStreamWaitEvent(stream, allocated_, 0);
  if (error == cudaSuccess) seen = recorded_ = allocations_;
  return Check(error, gpu_, "order a stream");
}

}  // namespace plait::cuda
