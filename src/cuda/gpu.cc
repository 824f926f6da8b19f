// An accelerator that is a CUDA device, and the library's entry point.

#include <fmt/core.h>

#include <optional>

#include "base/fd.h"
#include "base/mutex.h"
#include "cuda/launch.h"
#include "cuda/memory.h"
#include "cuda/watcher.h"
#include "tensor/commands.h"
#include "tensor/gpus.h"

namespace plait::cuda {
namespace {

class Gpu final : public Accelerator {
 public:
  explicit Gpu(int index)
      : index_(index),
        fork_depth_(fork_depth.load(std::memory_order_relaxed)),
        memory_(index),
        watcher_(index) {}

  std::string name() const override { return fmt::format("GPU {}", index_); }
  int cuda_index() const override { return index_; }

  Result<std::shared_ptr<void>> Allocate(std::size_t bytes) override {
    std::optional<OnGpu> on;
    PLAIT_RETURN_IF_ERROR(Enter(on));
    return memory_.Allocate(bytes);
  }

  Result<std::shared_ptr<void>> AllocatePinned(std::size_t bytes) override {
    std::optional<OnGpu> on;
    PLAIT_RETURN_IF_ERROR(Enter(on));
    return memory_.AllocatePinned(bytes);
  }

  Future<> Run(Stream which, Batch batch) override {
    std::optional<OnGpu> on;
    Status status = CheckBatch(batch);
    if (status.ok()) status = Enter(on);
    if (!status.ok()) return Future<>::Ready(status);
    Lane& lane = lanes_.at(static_cast<int>(which));
    const MutexLock lock(lane.mutex);
    status = memory_.Precede(lane.stream, lane.allocations_seen);
    for (const Command& command : batch.commands) {
      if (!status.ok()) break;
      status = std::visit([&](const auto& it) { return Enqueue(it, lane.stream); }, command);
    }
    return watcher_.Watch(lane.stream, std::move(batch.kept), status);
  }

  Future<> After(void* stream) override {
    std::optional<OnGpu> on;
    if (const Status status = Enter(on); !status.ok()) return Future<>::Ready(status);
    return watcher_.Watch(static_cast<cudaStream_t>(stream), {}, {});
  }

 private:
  struct Lane {
    Mutex mutex;  // Keeps a batch together.
    cudaStream_t stream = nullptr;
    std::uint64_t allocations_seen PLAIT_GUARDED_BY(mutex) = 0;
  };

  // An attempt to open that fails, as for want of memory, is made again by the next call.
  Status Enter(std::optional<OnGpu>& on) {
    if (fork_depth_ != fork_depth.load(std::memory_order_relaxed)) {
      return {Code::kFailedPrecondition,
              name() + " was inherited through fork, which CUDA does not allow"};
    }
    PLAIT_RETURN_IF_ERROR(on.emplace(index_).status());
    if (open_.load(std::memory_order_acquire)) return {};
    const MutexLock lock(opening_);
    if (open_.load(std::memory_order_relaxed)) return {};
    for (Lane& lane : lanes_) {
      if (lane.stream != nullptr) continue;
      // They neither wait for the default stream nor hold it up, and go before its long kernels.
      int least = 0;
      int greatest = 0;
      cudaDeviceGetStreamPriorityRange(&least, &greatest);
      PLAIT_RETURN_IF_ERROR(
          Check(cudaStreamCreateWithPriority(&lane.stream, cudaStreamNonBlocking, greatest), index_,
                "make a stream"));
    }
    PLAIT_RETURN_IF_ERROR(Check(LoadKernels(), index_, "load Plait's kernels"));
    PLAIT_RETURN_IF_ERROR(memory_.Open());
    PLAIT_RETURN_IF_ERROR(watcher_.Start());
    open_.store(true, std::memory_order_release);
    return {};
  }

  Status Enqueue(const command::Copy& copy, cudaStream_t stream) const {
    if (copy.bytes == 0) return {};
    return Check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, stream), index_,
                 "copy");
  }

  static Status Enqueue(const command::Launch& launch, cudaStream_t stream) {
    return launch.enqueue(stream);
  }

  template <typename Kernel>
  Status Enqueue(const Kernel& kernel, cudaStream_t stream) const {
    return Check(Launch(kernel, stream), index_, "launch a kernel");
  }

  const int index_;
  const std::uint32_t fork_depth_;
  Mutex opening_;
  std::atomic<bool> open_{false};  // Publishes the streams, the pool and the watcher.
  std::array<Lane, kStreams> lanes_;
  Memory memory_;
  Watcher watcher_;
};

Accelerator* Open(int index) {
  static Mutex mutex;  // Guards `gpus`, which outlive static destructors as tensors may.
  static auto* const gpus = new std::map<int, Gpu>;
  Fd::PrepareForFork();
  const MutexLock lock(mutex);
  return &gpus->try_emplace(index, index).first->second;
}

}  // namespace
}  // namespace plait::cuda

__attribute__((visibility("default"))) const plait::GpuEntry* PlaitGpusV1() {
  static constexpr plait::GpuEntry kEntry = {plait::cuda::Count, plait::cuda::Open};
  return &kEntry;
}
