#include "node/progress_loop.h"

#include <sched.h>

#include "base/event_loop.h"
#include "base/try.h"

namespace plait {

Status ProgressLoop::StartThread(const char* name, std::shared_ptr<void> owner,
                                 bool never_preempts) {
  const MutexLock lock(mutex_);
  const auto body = [this, owner = std::move(owner), never_preempts] {
    const sched_param priority = {};
    if (never_preempts && sched_getscheduler(0) == SCHED_OTHER)
      sched_setscheduler(0, SCHED_BATCH, &priority);
    Serve();
  };
  PLAIT_TRY(thread_, plait::StartThread(name, body));
  return {};
}

void ProgressLoop::Serve() {
  while (true) {
    {
      const MutexLock mail_lock(mail_mutex_);
      while (!std::exchange(roused_, false)) rousing_.Wait(mail_mutex_);
    }
    const MutexLock lock(mutex_);
    if (stopping_) return;
    if (!Unattended()) RunMail();  // Otherwise the first step does.
    if (!Unattended()) continue;
    Drive({.pace = own_pace_, .background = true}, [&] {
      mutex_.AssertHeld();
      return !Unattended();
    });
  }
}

void ProgressLoop::StopThread(bool wait) {
  stopping_ = true;
  std::thread thread = std::move(thread_);
  Leave();
  mutex_.unlock();
  Rouse();
  if (thread.joinable()) wait ? thread.join() : thread.detach();
  Enter();
}

void ProgressLoop::Shut() {
  WakeSleeper();
  while (sleeping_) changed_.Wait(mutex_);
  const MutexLock mail_lock(mail_mutex_);
  shut_ = true;
  doorbell_ = Doorbell(Fd());
}

void ProgressLoop::Mail(Task task, bool urgent) {
  {
    const MutexLock lock(mail_mutex_);
    mail_.push_back(std::move(task));
    has_mail_.store(true, std::memory_order_relaxed);
    if (!shut_) doorbell_.Ring();
  }
  if (urgent) Rouse();
}

void ProgressLoop::RunMailNow() {
  MutexLock lock(mail_mutex_);
  const std::vector<Task> mail = std::exchange(mail_, {});
  has_mail_.store(false, std::memory_order_relaxed);
  lock.unlock();
  for (const Task& task : mail) task();
}

void ProgressLoop::Rouse() {
  {
    const MutexLock lock(mail_mutex_);
    roused_ = true;
  }
  rousing_.notify_one();
}

void ProgressLoop::Enter(bool background) {
  if (mutex_.try_lock()) return;
  contenders_.fetch_add(1, std::memory_order_relaxed);
  if (!background) callers_.fetch_add(1, std::memory_order_relaxed);
  mutex_.lock();
  contenders_.fetch_sub(1, std::memory_order_relaxed);
  if (background) return;
  callers_.fetch_sub(1, std::memory_order_relaxed);
  callers_let_in_.fetch_add(1, std::memory_order_relaxed);
}

// The mutex is not fair: whoever has just released it takes it again before a waiter has woken.
void ProgressLoop::GiveWay(bool background) {
  constexpr Duration kLongestWake = std::chrono::microseconds(500);
  const unsigned let_in = callers_let_in_.load(std::memory_order_relaxed);
  mutex_.unlock();
  const TimePoint until = SystemClock().Now() + kLongestWake;
  while (callers_let_in_.load(std::memory_order_relaxed) == let_in && SystemClock().Now() < until)
    sched_yield();
  Enter(background);
}

void ProgressLoop::Leave() {
  WakeSleeper();
  WakeFollowers();
  if (Unattended()) Rouse();
}

bool ProgressLoop::Pause(Waiter& waiter, bool moved, TimePoint now) {
  RunTimers(now);
  if (moved || waiter.idle_since == kNever) {
    waiter.idle_since = now;
    waiter.has_yielded = false;
  }
  const Duration idle = now - waiter.idle_since;
  const bool spins = idle < waiter.pace.spin;
  const bool yields = !spins && idle < waiter.pace.awake && yielder_.Pays(now);
  if (yields) BeforeYielding(now);
  if (waiter.background && callers_.load(std::memory_order_relaxed) > 0) {
    GiveWay(true);
  } else if (yields || contenders_.load(std::memory_order_relaxed) > 0) {
    mutex_.unlock();
    sched_yield();
    const TimePoint back = SystemClock().Now();
    Enter(waiter.background);
    yielder_.Count(now, back, !std::exchange(waiter.has_yielded, true));
  }
  return !spins && !yields;
}

void ProgressLoop::Sleep(const Waiter& waiter) {
  TimePoint until = std::min(waiter.until, waiter.wake_by);
  if (sleeping_) {
    ++followers_;
    changed_.Wait(mutex_, until);
    --followers_;
    return;
  }
  armed_.clear();
  until = std::min(until, PrepareToSleep(armed_));
  watches_.assign(2 * armed_.size() + 1, {-1, 0, 0});
  watches_.back() = {doorbell_.fd(), POLLIN, 0};
  const std::span<pollfd> polled = watches_;  // Only the one thread that sleeps uses them.
  const auto watches = [&](std::size_t i) { return Link::Watches(&polled[2 * i], 2); };
  bool quiet = true;
  for (std::size_t i = 0; i < armed_.size(); ++i) quiet &= armed_[i]->Arm(watches(i));
  if (quiet) {
    sleeping_ = true;
    asleep_until_ = until;
    mutex_.unlock();
    const TimePoint now = SystemClock().Now();
    const timespec timeout = ToTimespec(std::max(until, now) - now);
    ppoll(polled.data(), polled.size(), until == kNever ? nullptr : &timeout, nullptr);
    if (polled.back().revents != 0) doorbell_.Clear();
    Enter(waiter.background);
    sleeping_ = false;
    asleep_until_ = TimePoint::min();
    if (stopping_) changed_.notify_all();
  }
  for (std::size_t i = 0; i < armed_.size(); ++i) armed_[i]->Disarm(watches(i));
}

}  // namespace plait
