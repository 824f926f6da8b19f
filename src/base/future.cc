#include "plait/future.h"

#include "base/clock.h"

namespace plait::internal {

bool FutureState::WaitFor(Duration timeout) {
  if (ready()) return true;
  const TimePoint until = Later(SystemClock().Now(), timeout);
  if (const auto producer = producer_.lock()) producer->Help(ticket_, until);
  if (ready()) return true;
  MutexLock lock(mutex_);
  while (!ready() && became_ready_.Wait(mutex_, until)) {
  }
  return ready();
}

void FutureState::OnReady(std::function<void()> callback) {
  {
    const MutexLock lock(mutex_);
    if (!ready()) {
      callbacks_.push_back(runner_ ? runner_->Wrap(std::move(callback)) : std::move(callback));
      return;
    }
  }
  callback();
}

bool FutureState::OnFailure(std::function<void()> callback) {
  const MutexLock lock(mutex_);
  if (ready()) return false;
  on_failure_.push_back(std::move(callback));
  return true;
}

void FutureState::Cancel() {
  if (ready()) return;
  if (const auto producer = producer_.lock()) producer->Cancel(ticket_);
}

void FutureState::ExpireAfter(Duration timeout) {
  if (ready()) return;
  if (const auto producer = producer_.lock()) producer->ExpireAfter(ticket_, timeout);
}

void FutureState::Publish(bool failed) {
  std::vector<std::function<void()>> callbacks;
  std::vector<std::function<void()>> on_failure;
  {
    const MutexLock lock(mutex_);
    on_failure.swap(on_failure_);
    for (std::size_t i = 0; failed && i < on_failure.size(); ++i) {
      std::function<void()>& callback = on_failure[i];
      callbacks_.push_back(runner_ ? runner_->Wrap(std::move(callback)) : std::move(callback));
    }
    ready_.store(true, std::memory_order_release);
    callbacks.swap(callbacks_);
  }
  became_ready_.notify_all();
  for (const auto& callback : callbacks) callback();
}

}  // namespace plait::internal
