#include "base/team.h"

#include <algorithm>

#include "base/clock.h"
#include "base/cores.h"
#include "base/event_loop.h"

namespace plait {

void Team::ShareOut(std::size_t bytes, const Job& job) {
  constexpr std::size_t kPage = 4096;
  constexpr int kMostSpins = 1024;
  const bool first = !std::exchange(started_, true);
  if (first) helpers_.reserve(kMostThreads);
  // Without a thread, its slice is the leader's.
  for (int slice = 1; first && slice < threads_; ++slice) {
    Result<std::thread> helper = StartThread("plait-copy", [this, slice] { Help(slice); });
    if (helper.ok()) helpers_.push_back(*std::move(helper));
  }
  const auto count = static_cast<int>(std::min<std::size_t>(threads_, bytes / kSmallestSlice));
  job_ = &job;
  bytes_ = bytes;
  slice_bytes_ = (bytes / count / kPage + (bytes % (count * kPage) != 0 ? 1 : 0)) * kPage;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int slice = 0; slice < count; ++slice)
    slices_[slice].open.store(true, std::memory_order_release);
  // One that is just falling asleep misses this job, and no more.
  if (sleepers_.load(std::memory_order_relaxed) > 0) {
    const MutexLock lock(mutex_);
    ++wakings_;
    sleepers_.store(0, std::memory_order_relaxed);
    woken_.notify_all();
  }
  for (int slice = 0; slice < count; ++slice) Take(slice);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins)
    spins < kMostSpins ? RelaxCpu() : std::this_thread::yield();
}

bool Team::Take(int slice) {
  std::atomic<bool>& open = slices_[slice].open;
  if (!open.load(std::memory_order_relaxed) || !open.exchange(false, std::memory_order_acquire))
    return false;
  const std::size_t at = slice * slice_bytes_;
  (*job_)(at, std::min(slice_bytes_, bytes_ - at));
  unfinished_.fetch_sub(1, std::memory_order_release);
  return true;
}

void Team::Help(int slice) {
  constexpr Duration kSpinTime = std::chrono::microseconds(100);
  while (true) {
    for (TimePoint until = SystemClock().Now() + kSpinTime; SystemClock().Now() < until;) {
      if (Take(slice)) until = SystemClock().Now() + kSpinTime;
      RelaxCpu();
    }
    const MutexLock lock(mutex_);
    sleepers_.fetch_add(1, std::memory_order_relaxed);
    for (const std::uint64_t seen = wakings_; wakings_ == seen && !disbanded_;) woken_.Wait(mutex_);
    if (disbanded_) return;
  }
}

void Team::Disband() {
  {
    const MutexLock lock(mutex_);
    disbanded_ = true;
  }
  woken_.notify_all();
  for (std::thread& helper : std::exchange(helpers_, {})) helper.join();
}

}  // namespace plait
