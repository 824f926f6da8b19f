// The shuttles of a link, as one side sees them. See layout.h.
#pragma once

#include <algorithm>
#include <array>

#include "tensor/shared_file.h"
#include "transport/shm/layout.h"

namespace plait::shm {

// Numbers here begin with the shuttles in this side's arena.
class Shuttles {
 public:
  static constexpr std::uint32_t kAll = 2 * kShuttlesPerSide;

  explicit Shuttles(std::byte* own) : own_(own) {
    for (std::uint32_t number = kShuttlesPerSide; number-- > 0;) Keep(number);
  }

  bool any_here() const { return count_ > 0; }
  // The one that came last, and so is the likeliest to be in the cache.
  std::uint32_t Take() { return here_[--count_]; }
  void Keep(std::uint32_t number) {
    if (std::find(here_.begin(), here_.begin() + count_, number) == here_.begin() + count_)
      here_[count_++] = number;
  }
  std::byte* At(std::uint32_t number) const {
    return (number < kShuttlesPerSide ? own_ : peers_.data()) +
           number % kShuttlesPerSide * kShuttleBytes;
  }

  // For the number in a cell of the peer's. It gives kAll if that shuttle is not to be had.
  std::uint32_t Find(std::uint64_t peers_number, SharedFileView& arena, const Outbox& inbox) {
    if (peers_.data() == nullptr)
      peers_ = arena.Writable(inbox.shuttles, kShuttlesPerSide * kShuttleBytes);
    if (peers_.data() == nullptr || peers_number >= kAll) return kAll;
    return (peers_number + kShuttlesPerSide) % kAll;
  }

 private:
  std::byte* const own_;
  Mapping peers_;
  std::array<std::uint32_t, kAll> here_ = {};
  std::size_t count_ = 0;
};

}  // namespace plait::shm
