#include "tensor/copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/copy.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace plait::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

enum class Way : std::uint8_t { kStore, kFetch, kStream };

// Only whole cache lines are streamed: part of one would cost a read of the rest. The processor's
// own prefetching stops at every page; this stops at the end, past which a peer may be at work.
template <Way kWay>
void CopyLines(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kAhead = 2048;
  const hn::CappedTag<std::uint8_t, kLine> d;
  std::size_t at = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  std::memcpy(to, from, at);
  for (; at + kLine <= bytes; at += kLine) {
    if (kWay != Way::kStream && at + kAhead < bytes) {
      hwy::Prefetch(from + at + kAhead);
      if constexpr (kWay == Way::kFetch) hwy::Prefetch(to + at + kAhead);
    }
    for (std::size_t i = 0; i < kLine; i += hn::Lanes(d)) {
      const auto value = hn::LoadU(d, reinterpret_cast<const std::uint8_t*>(from + at + i));
      if constexpr (kWay == Way::kStream) {
        hn::Stream(value, d, reinterpret_cast<std::uint8_t*>(to + at + i));
      } else {
        hn::Store(value, d, reinterpret_cast<std::uint8_t*>(to + at + i));
      }
    }
    asm volatile("");  // Or the compiler turns the loop back into memcpy.
  }
  std::memcpy(to + at, from + at, bytes - at);
}

void StoreLines(std::byte* to, const std::byte* from, std::size_t bytes) {
  CopyLines<Way::kStore>(to, from, bytes);
}

void FetchLines(std::byte* to, const std::byte* from, std::size_t bytes) {
  CopyLines<Way::kFetch>(to, from, bytes);
}

void StreamLines(std::byte* to, const std::byte* from, std::size_t bytes) {
  CopyLines<Way::kStream>(to, from, bytes);
  hwy::FlushStream();
}

}  // namespace
}  // namespace plait::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait {

HWY_EXPORT(StoreLines);
HWY_EXPORT(FetchLines);
HWY_EXPORT(StreamLines);

void CachedCopy(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes > 8192) return HWY_DYNAMIC_DISPATCH(StoreLines)(to, from, bytes);
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void FetchingCopy(std::byte* to, const std::byte* from, std::size_t bytes) {
  HWY_DYNAMIC_DISPATCH(FetchLines)(to, from, bytes);
}

void StreamingCopy(std::byte* to, const std::byte* from, std::size_t bytes) {
  HWY_DYNAMIC_DISPATCH(StreamLines)(to, from, bytes);
}

}  // namespace plait
#endif
