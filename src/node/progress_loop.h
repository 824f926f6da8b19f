// The threads around single-threaded logic that polls links, and how they wait. The logic is a
// rank's collective executor, a client or a worker.
//
// One mutex guards the logic and its links, and whoever holds it may drive them. The loop's own
// thread drives while they are unattended. A driver with nothing to do spins, then yields, then
// sleeps in poll(2) on the links. One thread sleeps there; others wait for it on a condition.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/cores.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "base/yielder.h"
#include "transport/link.h"

namespace plait {

class ProgressLoop {
 protected:
  using Task = std::function<void()>;

  // How long a driver stays awake after the last progress: spinning, and in all.
  struct Pace {
    Duration spin{};
    Duration awake{};
  };
  // One thread's state while it drives.
  struct Waiter {
    Pace pace;
    TimePoint until = kNever;
    TimePoint idle_since = kNever;
    TimePoint wake_by = kNever;  // For Attend, to cut a sleep short.
    bool background = false;
    bool has_yielded = false;  // Since `idle_since`.
  };

  ProgressLoop(Doorbell doorbell, Pace own_pace)
      : own_pace_(own_pace), doorbell_(std::move(doorbell)) {}
  virtual ~ProgressLoop() = default;

  // Does a bounded amount of work, with the mail, and returns whether there was any. With a
  // `glance` it need not look at every link.
  virtual bool Step(bool glance) PLAIT_REQUIRES(mutex_) = 0;
  // Whether the loop's own thread is to drive, if no caller does.
  virtual bool HasWork() PLAIT_REQUIRES(mutex_) = 0;
  // Adds the links to sleep on, which must last until the next Step, and gives the latest time to
  // wake.
  virtual TimePoint PrepareToSleep(std::vector<Link*>& links) PLAIT_REQUIRES(mutex_) = 0;
  // Now and then, for logic whose steps read no clock.
  virtual void RunTimers(TimePoint /*now*/) PLAIT_REQUIRES(mutex_) {}
  virtual void BeforeYielding(TimePoint /*now*/) PLAIT_REQUIRES(mutex_) {}

  // The thread keeps `owner`. One that `never_preempts` takes an idle core if there is one.
  Status StartThread(const char* name, std::shared_ptr<void> owner, bool never_preempts);
  void StopThread(bool wait) PLAIT_REQUIRES(mutex_);
  // After that: waits for the thread that sleeps, and closes the doorbell.
  void Shut() PLAIT_REQUIRES(mutex_);

  // Thread-safe, and never waits for the logic. Unless it is `urgent`, only a driver is woken.
  void Mail(Task task, bool urgent = true);
  // Returns whether there was any.
  bool RunMail() PLAIT_REQUIRES(mutex_) {
    const bool any = has_mail_.load(std::memory_order_relaxed);
    if (any) RunMailNow();
    return any;
  }

  // Takes the mutex. Those that need it may let go of it for a while.
  void Enter(bool background = false) PLAIT_ACQUIRES(mutex_);
  // After changing the logic: sees to it that somebody acts on that.
  void Leave() PLAIT_REQUIRES(mutex_);
  // Returns since when nothing has moved. `attend` gets the waiter and the time, now and then.
  template <typename Done, typename Attend>
  TimePoint Drive(Waiter waiter, Done done, Attend attend) PLAIT_REQUIRES(mutex_);
  template <typename Done>
  TimePoint Drive(Waiter waiter, Done done) PLAIT_REQUIRES(mutex_) {
    return Drive(waiter, done, [](Waiter& /*waiter*/, TimePoint /*now*/) {});
  }
  // Wakes the thread in poll(2), if it would otherwise sleep past `due`.
  void WakeSleeper(TimePoint due = TimePoint::min()) PLAIT_REQUIRES(mutex_) {
    if (asleep_until_ <= due) return;
    asleep_until_ = TimePoint::min();
    doorbell_.Ring();
  }
  // Whether a thread of the program's is driving, and so doing no work of its own.
  bool attended() const PLAIT_REQUIRES(mutex_) { return waiters_ > 0; }
  void WakeFollowers() PLAIT_REQUIRES(mutex_) {
    if (followers_ > 0) changed_.notify_all();
  }

  Mutex mutex_;
  Yielder yielder_ PLAIT_GUARDED_BY(mutex_);
  std::atomic<int> contenders_{0};  // Threads that wait for it, so that a spinner lets go.

 private:
  static constexpr unsigned kStepsPerClockRead = 32;

  bool Unattended() PLAIT_REQUIRES(mutex_) { return waiters_ == 0 && !stopping_ && HasWork(); }
  void RunMailNow() PLAIT_REQUIRES(mutex_);
  void GiveWay(bool background) PLAIT_REQUIRES(mutex_);
  // The slow part of a wait. Returns whether it is time to sleep.
  bool Pause(Waiter& waiter, bool moved, TimePoint now) PLAIT_REQUIRES(mutex_);
  void Sleep(const Waiter& waiter) PLAIT_REQUIRES(mutex_);
  void Rouse();
  void Serve();

  const Pace own_pace_;
  Doorbell doorbell_;  // Wakes the thread in poll(2). Closed by Shut.

  Mutex mail_mutex_;
  std::vector<Task> mail_ PLAIT_GUARDED_BY(mail_mutex_);
  bool shut_ PLAIT_GUARDED_BY(mail_mutex_) = false;
  bool roused_ PLAIT_GUARDED_BY(mail_mutex_) = true;
  Condition rousing_;  // For the loop's own thread.

  // These three, like contenders_, publish nothing.
  std::atomic<bool> has_mail_{false};
  std::atomic<int> callers_{0};  // The contenders for which even a busy driver lets go.
  std::atomic<unsigned> callers_let_in_{0};

  int waiters_ PLAIT_GUARDED_BY(mutex_) = 0;    // Callers that drive.
  int followers_ PLAIT_GUARDED_BY(mutex_) = 0;  // Threads that wait on changed_.
  bool sleeping_ PLAIT_GUARDED_BY(mutex_) = false;
  bool stopping_ PLAIT_GUARDED_BY(mutex_) = false;
  TimePoint asleep_until_ PLAIT_GUARDED_BY(mutex_) = TimePoint::min();  // That once it is woken.
  Condition changed_;  // Something has ended, or a thread has stopped driving.
  std::vector<Link*> armed_ PLAIT_GUARDED_BY(mutex_);
  std::vector<pollfd> watches_ PLAIT_GUARDED_BY(mutex_);
  std::thread thread_ PLAIT_GUARDED_BY(mutex_);
};

template <typename Done, typename Attend>
TimePoint ProgressLoop::Drive(Waiter waiter, Done done, Attend attend) {
  if (!waiter.background) ++waiters_;
  const bool spins = waiter.pace.spin > Duration();
  bool moved = false;
  for (unsigned steps = 1; !done(); ++steps) {
    const bool moved_now = Step(true);
    if (done()) break;
    moved |= moved_now;
    if (moved_now && callers_.load(std::memory_order_relaxed) > 0) GiveWay(waiter.background);
    if ((moved_now || spins) && steps % kStepsPerClockRead != 0) {
      if (!moved_now) RelaxCpu();
      continue;
    }
    const TimePoint now = SystemClock().Now();
    if (now >= waiter.until) break;
    attend(waiter, now);
    if (!Pause(waiter, std::exchange(moved, false), now)) continue;
    // The lock has been free, so look once more before sleeping.
    moved = Step(false);
    if (!moved && !done()) Sleep(waiter);
    if (moved) waiter.idle_since = kNever;
    steps = kStepsPerClockRead - 1;
  }
  if (!waiter.background) --waiters_;
  Leave();
  return waiter.idle_since;
}

}  // namespace plait
