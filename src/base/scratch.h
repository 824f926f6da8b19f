// Working memory that is reused from call to call.
#pragma once

#include <cstddef>
#include <memory>

namespace plait {

// Uninitialised memory that only ever grows, aligned to a cache line.
class Scratch {
 public:
  // The contents do not survive growth.
  std::byte* Reserve(std::size_t bytes) {
    if (bytes > capacity_) {
      lines_ = std::make_unique_for_overwrite<Line[]>((bytes + sizeof(Line) - 1) / sizeof(Line));
      capacity_ = bytes;
    }
    return data();
  }
  std::byte* data() const { return reinterpret_cast<std::byte*>(lines_.get()); }
  std::size_t capacity() const { return capacity_; }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  std::size_t capacity_ = 0;
};

}  // namespace plait
