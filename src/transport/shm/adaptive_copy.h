// Copies into memory that another core has just read, in whichever way is faster at the moment.
//
// Between cores that share a cache, ordinary stores win. Between cores that do not (two sockets, or
// two dies of one), each ordinary store must first take its line back from the reader, and
// streaming stores are about three times as fast, for the reader as well. Which case holds cannot
// be looked up: ranks migrate, and a virtual machine hides where its cores are. So now and then a
// few copies are timed in each way. The bytes are the same either way.
//
// The same choice arises for memory that is in no cache: some processors stream to it faster, and
// others fetch it and store.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/team.h"
#include "tensor/copy.h"

namespace plait {

class AdaptiveCopy {
 public:
  using Way = void (*)(std::byte* to, const std::byte* from, std::size_t bytes);

  // Streaming sends the reader to memory, which the writer's time does not show.
  AdaptiveCopy() : AdaptiveCopy(CachedCopy, 1.0F, 0.035F) {}
  // For memory that is in no cache. There it is ordinary stores that have a cost after the copy's
  // end, as their lines are written back.
  static AdaptiveCopy ToMemory() { return {FetchingCopy, 0.8F, 0.0F}; }

  void Copy(std::byte* to, const std::byte* from, std::size_t bytes, Team* team = nullptr) {
    if (bytes >= kSmallest) return CopyLarge(to, from, bytes, team);
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

 private:
  static constexpr std::size_t kSmallest = 2048;
  static constexpr std::size_t kSamples = 3;

  struct SizeClass {
    std::uint32_t copies = 0;  // In this period.
    std::uint32_t period = 80;
    bool streaming = false;
    // The latest nanoseconds a byte, ordinary and streaming.
    std::array<std::array<float, kSamples>, 2> costs = {};
  };

  AdaptiveCopy(Way ordinary, float factor, float surcharge)
      : ordinary_(ordinary), factor_(factor), surcharge_(surcharge) {}
  void CopyLarge(std::byte* to, const std::byte* from, std::size_t bytes, Team* team);

  Way ordinary_;
  // On the time of streaming. The surcharge is in nanoseconds a byte.
  float factor_;
  float surcharge_;
  std::array<SizeClass, 3> classes_;  // From 2, 8 and 32 KiB.
};

}  // namespace plait
