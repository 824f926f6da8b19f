#include "mapped_tensor.h"

#include <ATen/EmptyTensor.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "errors.h"
#include "plait/mutex.h"
#include "plait/tensor.h"

namespace plait::c10d_adapter {
namespace {

// Mapped memory stays shared through a fork, which the program has not asked for. So the child gets
// a private copy in its place. The parent keeps that copy, so that children which are forked in a
// row, as a DataLoader's are, share its pages.
class Blocks {
 public:
  static Blocks& Get() {
    static auto* const blocks = new Blocks;  // Tensors may outlive static destructors.
    return *blocks;
  }

  void Add(const Tensor& memory) {
    const internal::MutexLock lock(mutex_);
    blocks_[memory.data()].memory = memory;
  }

  void Free(void* data) {
    internal::MutexLock lock(mutex_);
    const auto block = blocks_.extract(data);
    lock.unlock();
    if (block && block.mapped().copy != MAP_FAILED)
      munmap(block.mapped().copy, block.mapped().memory.bytes());
  }

 private:
  struct Block {
    Tensor memory;
    void* copy = MAP_FAILED;
    bool shared = true;
  };

  Blocks() {
    pthread_atfork([] { Get().BeforeFork(); }, []() PLAIT_UNCHECKED { Get().mutex_.unlock(); },
                   [] { Get().InChild(); });
  }

  void BeforeFork() PLAIT_UNCHECKED {
    mutex_.lock();
    for (auto& [data, block] : blocks_) {
      const std::size_t bytes = block.memory.bytes();
      if (!block.shared) continue;
      if (block.copy == MAP_FAILED) {
        block.copy =
            mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      }
      if (block.copy != MAP_FAILED && std::memcmp(block.copy, data, bytes) != 0)
        std::memcpy(block.copy, data, bytes);
    }
  }

  // Without memory for a copy, the child must not be able to touch the parent's.
  void InChild() PLAIT_UNCHECKED {
    for (auto& [data, block] : blocks_) {
      const std::size_t bytes = block.memory.bytes();
      if (!std::exchange(block.shared, false)) continue;
      void* copy = std::exchange(block.copy, MAP_FAILED);
      if (copy == MAP_FAILED ||
          mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, data) == MAP_FAILED) {
        mprotect(data, bytes, PROT_NONE);
      }
    }
    mutex_.unlock();
  }

  internal::Mutex mutex_;  // Held across fork.
  std::map<void*, Block> blocks_ PLAIT_GUARDED_BY(mutex_);
};

class MappedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    const Result<Tensor> memory = Tensor::Empty(DType::kUInt8, {static_cast<std::int64_t>(bytes)});
    if (!memory.ok()) throw StatusError(memory.status());
    Blocks::Get().Add(*memory);
    return {memory->data(), memory->data(), [](void* data) { Blocks::Get().Free(data); },
            c10::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

at::Tensor MappedTensor(std::int64_t size, at::ScalarType type) {
  static auto* const allocator = new MappedAllocator;  // Tensors may outlive static destructors.
  return at::detail::empty_generic({size}, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   type, std::nullopt);
}

}  // namespace plait::c10d_adapter
