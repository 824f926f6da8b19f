#include "transport/shm/adaptive_copy.h"

#include <algorithm>
#include <atomic>
#include <chrono>

namespace plait {
namespace {

// The first copies are all trials. They outlast the page faults of fresh memory.
constexpr std::uint32_t kFirstTrials = 24;
// A trial of the slower way then comes less than once in a hundred, and stays out of the p99.
constexpr std::uint32_t kTrialPeriod = 127;

}  // namespace

void AdaptiveCopy::CopyLarge(std::byte* to, const std::byte* from, std::size_t bytes, Team* team) {
  const auto copy = [&](bool streaming) {
    const Way way = streaming ? StreamingCopy : ordinary_;
    if (team == nullptr) return way(to, from, bytes);
    team->Share(bytes, [&](std::size_t at, std::size_t slice) { way(to + at, from + at, slice); });
  };
  SizeClass& size = classes_[bytes < 4 * kSmallest ? 0 : bytes < 16 * kSmallest ? 1 : 2];
  if (++size.copies % kTrialPeriod != 0 && size.trials >= kFirstTrials) {
    return copy(size.streaming);
  }
  const std::uint32_t trial = size.trials++;
  const auto start = std::chrono::steady_clock::now();
  copy(trial % 2 == 1);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // Waits for the stores.
  const std::chrono::duration<float, std::nano> time = std::chrono::steady_clock::now() - start;
  size.costs[trial % 2][trial / 2 % kSamples] = time.count() / static_cast<float>(bytes);

  const auto median = [](std::array<float, kSamples> costs) {
    std::ranges::sort(costs);
    return costs[kSamples / 2];
  };
  size.streaming = median(size.costs[1]) * handicap_ < median(size.costs[0]);
}

}  // namespace plait
