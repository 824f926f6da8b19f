// The allocator behind Tensor::Empty.
//
// All blocks of a process lie in one shared file. A peer gets that file once, when a link opens,
// and can then read any block from its offset alone: no block costs a descriptor or a message.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "base/mutex.h"
#include "tensor/shared_file.h"

namespace plait {

// Thread-safe. A forked child keeps the blocks that it inherited, and starts a heap of its own.
class MappedHeap {
 public:
  static MappedHeap& Get();

  // Page-aligned. Dropping the last reference gives the pages back to the system.
  Result<std::shared_ptr<void>> Allocate(std::size_t bytes);

  // Where the range lies in the file, if it lies in one block.
  std::optional<std::uint64_t> Find(const void* data, std::size_t bytes);

  // The file, for passing to a peer.
  Result<int> fd();

 private:
  struct Block {
    Mapping mapping;
    std::uint64_t offset;
    std::uint64_t forks;  // forks_ at its allocation.
  };

  MappedHeap();
  Status OpenFile() PLAIT_REQUIRES(mutex_);
  void Free(std::uintptr_t address);
  void AddGap(std::uint64_t offset, std::uint64_t size) PLAIT_REQUIRES(mutex_);
  // Gives the size of the gap that began there, or 0.
  std::uint64_t TakeGap(std::uint64_t offset) PLAIT_REQUIRES(mutex_);

  std::atomic<bool> used_{false};  // Spares the lock in processes that never allocate.
  Mutex mutex_;                    // Held across fork.
  std::optional<SharedFile> file_ PLAIT_GUARDED_BY(mutex_);
  std::map<std::uintptr_t, Block> blocks_ PLAIT_GUARDED_BY(mutex_);  // By address.
  std::map<std::uintptr_t, Block> inherited_
      PLAIT_GUARDED_BY(mutex_);  // The same, in the file of an ancestor.
  std::map<std::uint64_t, std::uint64_t> free_
      PLAIT_GUARDED_BY(mutex_);  // Offset to size; no two touch.
  std::set<std::pair<std::uint64_t, std::uint64_t>> free_by_size_
      PLAIT_GUARDED_BY(mutex_);  // The same, turned round.
  std::uint64_t forks_ PLAIT_GUARDED_BY(mutex_) = 0;
};

}  // namespace plait
