#include "transport/shm/adaptive_copy.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "transport/shm/layout.h"

namespace plait {
namespace {

// Each way leaves the lines where the other is slow to find them, and so would always seem the
// better one. A way is therefore timed only after it has been through all the slots in use.
constexpr std::uint32_t kUntimed = shm::kSlotsPerLink;
// Less than one copy in a hundred then takes the slower way.
constexpr std::uint32_t kLongestPeriod = 1280;

}  // namespace

void AdaptiveCopy::CopyLarge(std::byte* to, const std::byte* from, std::size_t bytes, Team* team) {
  const auto copy = [&](bool streaming) {
    const Way way = streaming ? StreamingCopy : ordinary_;
    if (team == nullptr) return way(to, from, bytes);
    team->Share(bytes, [&](std::size_t at, std::size_t slice) { way(to + at, from + at, slice); });
  };
  SizeClass& size = classes_[bytes < 4 * kSmallest ? 0 : bytes < 16 * kSmallest ? 1 : 2];
  // A period begins with a trial of the present way, and one of the other.
  constexpr std::uint32_t kTrial = kUntimed + kSamples;
  if (size.copies == size.period) {
    size.copies = 0;
    size.period = std::min(2 * size.period, kLongestPeriod);
  }
  const std::uint32_t number = size.copies++;
  const bool streaming = size.streaming != (number / kTrial == 1);
  if (number >= 2 * kTrial || number % kTrial < kUntimed) return copy(streaming);
  const auto start = std::chrono::steady_clock::now();
  copy(streaming);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // Waits for the stores.
  const std::chrono::duration<float, std::nano> time = std::chrono::steady_clock::now() - start;
  size.costs[streaming ? 1 : 0][number % kTrial - kUntimed] =
      time.count() / static_cast<float>(bytes);
  if (number + 1 < 2 * kTrial) return;

  const auto median = [](std::array<float, kSamples> costs) {
    std::ranges::sort(costs);
    return costs[kSamples / 2];
  };
  size.streaming = median(size.costs[1]) * factor_ + surcharge_ < median(size.costs[0]);
}

}  // namespace plait
