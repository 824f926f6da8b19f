// A GPU's memory, and the pinned host memory that its copies use.
//
// Device memory comes from a pool of CUDA's stream-ordered allocator, on a stream that does nothing
// else. Other streams are made to follow that one before they run anything. Memory is given back
// only when its last batch is known to have ended, so the pool can hand it out again at once.
//
// A fractional GPU has no pools. There, blocks come from cudaMalloc and are kept for reuse until
// memory runs out, since freeing one would wait for the whole GPU.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "cuda/runtime.h"

namespace plait::cuda {

// Thread-safe, and never destroyed. The GPU must be the current device for each call.
class Memory {
 public:
  explicit Memory(int gpu) : gpu_(gpu) {}

  Status Open();
  Result<std::shared_ptr<void>> Allocate(std::size_t bytes);
  Result<std::shared_ptr<void>> AllocatePinned(std::size_t bytes);
  // Orders the stream after all allocations so far. `seen` is the stream's own note of them.
  Status Precede(cudaStream_t stream, std::uint64_t& seen);

 private:
  cudaError_t Take(void*& data, std::size_t bytes);
  void ReleaseBlocks();
  void Free(void* data, std::size_t bytes);

  const int gpu_;
  std::uint32_t fork_depth_ = 0;
  cudaMemPool_t pool_ = nullptr;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t allocated_ = nullptr;

  Mutex mutex_;  // Also guards the recording of allocated_.
  std::uint64_t allocations_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::uint64_t recorded_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::size_t freed_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::multimap<std::size_t, void*> blocks_ PLAIT_GUARDED_BY(mutex_);  // Idle, by their size.
  // By the logarithm of their size. They are kept, since freeing one would wait for the whole GPU.
  std::array<std::vector<void*>, 64> pinned_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::cuda
