#include "tensor/mapped_heap.h"

#include <fmt/core.h>
#include <pthread.h>
#include <sys/sysinfo.h>

#include <algorithm>

namespace plait {

MappedHeap& MappedHeap::Get() {
  static auto* const heap = new MappedHeap;  // Blocks may outlive static destructors.
  return *heap;
}

MappedHeap::MappedHeap() {
  // Fork takes locks in the reverse order of registration, and ours comes before the descriptors'.
  Fd::PrepareForFork();
  pthread_atfork([]() PLAIT_UNCHECKED { Get().mutex_.lock(); },
                 []() PLAIT_UNCHECKED {
                   ++Get().forks_;
                   Get().mutex_.unlock();
                 },
                 []() PLAIT_UNCHECKED {
                   MappedHeap& heap = Get();
                   heap.inherited_.merge(heap.blocks_);
                   heap.free_.clear();
                   heap.free_by_size_.clear();
                   heap.file_.reset();
                   heap.mutex_.unlock();
                 });
}

Status MappedHeap::OpenFile() {
  if (file_) return {};
  Result<SharedFile> file = SharedFile::Create("plait-heap");
  if (!file.ok()) return file.status();
  file_ = *std::move(file);
  return {};
}

Result<int> MappedHeap::fd() {
  const MutexLock lock(mutex_);
  PLAIT_RETURN_IF_ERROR(OpenFile());
  return file_->fd();
}

Result<std::shared_ptr<void>> MappedHeap::Allocate(std::size_t bytes) {
  // The kernel would grant any size here, and kill the process when the pages are touched.
  struct sysinfo system = {};
  sysinfo(&system);
  const std::uint64_t memory = (system.totalram + system.totalswap) * system.mem_unit;
  if (bytes > memory) {
    return Status(Code::kResourceExhausted,
                  fmt::format("cannot allocate {} bytes on a host that has {}", bytes, memory));
  }
  const std::size_t size = SharedFile::RoundToPages(std::max<std::size_t>(bytes, 1));

  MutexLock lock(mutex_);
  PLAIT_RETURN_IF_ERROR(OpenFile());
  const auto gap = free_by_size_.lower_bound({size, 0});
  const std::uint64_t offset = gap == free_by_size_.end() ? file_->size() : gap->second;
  Result<Mapping> mapping = file_->Map(offset, size);
  if (!mapping.ok()) return mapping.status();
  if (const std::uint64_t room = TakeGap(offset); room > size) AddGap(offset + size, room - size);
  void* data = mapping->data();
  blocks_.emplace(reinterpret_cast<std::uintptr_t>(data),
                  Block{*std::move(mapping), offset, forks_});
  used_.store(true, std::memory_order_relaxed);
  lock.unlock();
  return std::shared_ptr<void>(
      data, [this](void* block) { Free(reinterpret_cast<std::uintptr_t>(block)); });
}

void MappedHeap::Free(std::uintptr_t address) {
  MutexLock lock(mutex_);
  if (inherited_.erase(address) > 0) return;
  const auto entry = blocks_.extract(address);
  std::uint64_t offset = entry.mapped().offset;
  std::uint64_t size = entry.mapped().mapping.size();
  file_->Discard(offset, size);
  // A child may still write to a block that it inherited, so that range is never used again.
  if (entry.mapped().forks != forks_) return;

  size += TakeGap(offset + size);
  if (auto before = free_.lower_bound(offset); before != free_.begin()) {
    --before;
    if (before->first + before->second == offset) {
      offset = before->first;
      size += TakeGap(offset);
    }
  }
  AddGap(offset, size);
}

void MappedHeap::AddGap(std::uint64_t offset, std::uint64_t size) {
  free_.emplace(offset, size);
  free_by_size_.emplace(size, offset);
}

std::uint64_t MappedHeap::TakeGap(std::uint64_t offset) {
  const auto gap = free_.extract(offset);
  if (!gap) return 0;
  free_by_size_.erase({gap.mapped(), offset});
  return gap.mapped();
}

std::optional<std::uint64_t> MappedHeap::Find(const void* data, std::size_t bytes) {
  if (!used_.load(std::memory_order_relaxed)) return std::nullopt;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const MutexLock lock(mutex_);
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(after);
  if (address + bytes > start + block.mapping.size()) return std::nullopt;
  return block.offset + (address - start);
}

}  // namespace plait
