// Memory that other processes can map: a memfd, which has no name in any file system, is not
// bounded by /dev/shm, and is gone with its last user however that ends.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/fd.h"

namespace plait {

class Mapping {
 public:
  Mapping() = default;
  static Result<Mapping> Create(int fd, std::uint64_t offset, std::size_t bytes, bool writable);
  Mapping(Mapping&& other) noexcept;
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

// The owner's side. The file can never shrink, so that no reader can get SIGBUS.
class SharedFile {
 public:
  static Result<SharedFile> Create(const char* name);
  // Offsets and sizes are multiples of this.
  static std::size_t RoundToPages(std::size_t bytes);

  // Maps a range for writing, and grows the file to hold it.
  Result<Mapping> Map(std::uint64_t offset, std::size_t bytes);
  // Gives a range's pages back to the system, in every process that maps them.
  void Discard(std::uint64_t offset, std::size_t bytes) const;

  int fd() const { return fd_.get(); }
  std::uint64_t size() const { return size_; }

 private:
  explicit SharedFile(Fd fd) : fd_(std::move(fd)) {}
  Fd fd_;
  std::uint64_t size_ = 0;
};

// A reader's side: read-only, and mapped a window at a time as it is used.
class SharedFileView {
 public:
  static constexpr std::size_t kLongestRange = 2 << 20;

  static Result<SharedFileView> Open(Fd fd);

  // Null if the range is not in the file, is too long or cannot be mapped.
  const std::byte* At(std::uint64_t offset, std::size_t bytes) {
    const std::uint64_t window = offset / kWindow;
    if (offset > size_ || bytes > size_ - offset || bytes > kLongestRange ||
        window >= windows_.size() || windows_[window].data() == nullptr) {
      if (!MapWindow(offset, bytes)) return nullptr;
    }
    return windows_[window].data() + offset % kWindow;
  }
  // A mapping of its own, for writing too. It is empty where At would give null.
  Mapping Writable(std::uint64_t offset, std::size_t bytes);
  // Not good once the system has refused a mapping.
  const Status& refusal() const { return refusal_; }

 private:
  static constexpr std::uint64_t kWindow = 64 << 20;

  explicit SharedFileView(Fd fd) : fd_(std::move(fd)) {}
  bool MapWindow(std::uint64_t offset, std::size_t bytes);

  Fd fd_;
  std::uint64_t size_ = 0;
  std::vector<Mapping> windows_;  // Each overlaps the next by kLongestRange.
  Status refusal_;
};

}  // namespace plait
