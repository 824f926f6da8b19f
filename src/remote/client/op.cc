#include "remote/client/op.h"

#include "base/log.h"

namespace plait::eager {

Op::~Op() {
  if (!has_effect || observed || error.ok() || error.code() == Code::kCancelled) return;
  static std::atomic<TimePoint> quiet_until{};  // Publishes nothing.
  const TimePoint now = SystemClock().Now();
  if (now < quiet_until.load(std::memory_order_relaxed)) return;
  quiet_until.store(now + std::chrono::seconds(1), std::memory_order_relaxed);
  Log(LogLevel::kWarning, "an update has failed, and nothing has read its result: {}",
      error.message());
}

void DeferredReleases::Add(const Release& release) {
  if (fork_depth_ != fork_depth.load(std::memory_order_relaxed)) return;
  const MutexLock lock(mutex_);
  if (!wake_) return;
  releases_.push_back(release);
  any_.store(true, std::memory_order_relaxed);
  if (!std::exchange(woken_, true)) wake_();
}

std::vector<DeferredReleases::Release> DeferredReleases::Collect() {
  const MutexLock lock(mutex_);
  any_.store(false, std::memory_order_relaxed);
  return std::exchange(releases_, {});
}

bool DeferredReleases::Rest() {
  const MutexLock lock(mutex_);
  woken_ = !releases_.empty();
  return !woken_;
}

bool DeferredReleases::closed() {
  const MutexLock lock(mutex_);
  return !wake_;
}

void DeferredReleases::Close() {
  const MutexLock lock(mutex_);
  wake_ = nullptr;
  releases_.clear();
}

}  // namespace plait::eager
