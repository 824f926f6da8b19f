// A scheduler that any thread can step into. Single-threaded logic then runs on whichever thread
// has news for it, with no hop to another. A thread of its own sees to timers, sockets and links.
#pragma once

#include <poll.h>

#include <atomic>
#include <span>
#include <vector>

#include "base/event_loop.h"
#include "base/fifo.h"
#include "base/mutex.h"

namespace plait {

// Work that is found by looking. Only the reactor's own thread calls these.
class Poller {
 public:
  // Returns whether anything moved.
  virtual bool Poll() = 0;
  // Appends what to sleep on, or returns false if there is news. Disarm follows either way.
  virtual bool Arm(std::vector<pollfd>& watches) = 0;
  virtual void Disarm(std::span<pollfd> watches) = 0;

 protected:
  ~Poller() = default;
};

// How long a thread goes on looking, and yielding, after the last news. Waking costs tens of
// microseconds, and an answer usually comes sooner than this.
inline constexpr Duration kLinger = std::chrono::microseconds(300);

class Reactor final : public Scheduler {
 public:
  // While one lives, its thread counts as running a task of the reactor. Turns do not nest.
  class PLAIT_SCOPED_LOCK Turn {
   public:
    explicit Turn(Reactor& reactor) PLAIT_ACQUIRES(reactor.mutex_);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    // Runs what was posted meanwhile, or leaves it to the reactor's thread if that takes long.
    ~Turn() PLAIT_RELEASES() PLAIT_UNCHECKED;

   private:
    Reactor& reactor_;
    Reactor* const outer_;
  };

  static Result<std::unique_ptr<Reactor>> Create();
  Reactor(std::unique_ptr<EventLoop> loop, Doorbell doorbell)
      : loop_(std::move(loop)), doorbell_(std::move(doorbell)) {}
  ~Reactor() override { Stop(); }

  TimePoint Now() const override { return loop_->Now(); }
  // Tasks that are posted in a turn may overtake those from outside.
  void Post(std::function<void()> task) override;
  TimerId After(Duration delay, std::function<void()> task) override {
    return loop_->After(delay, std::move(task));
  }
  void Cancel(TimerId timer) override { loop_->Cancel(timer); }

  // These three only in a turn.
  EventLoop& loop() { return *loop_; }
  // Runs `task` on this thread once the turn has ended, and so under no lock.
  void Defer(std::function<void()> task) {
    mutex_.AssertHeld();
    deferred_.push_back(std::move(task));
  }
  // Has the reactor's thread poll again.
  void Wake() {
    mutex_.AssertHeld();
    restless_ = true;
  }

  // Whether this thread is running a deferred task, in which it must not wait for the reactor.
  static bool InDeferredTask();

  Status Start(const char* thread_name, Poller& poller);
  // Ends the thread. Turns still work, but nothing else runs.
  void Stop();

 private:
  void Serve(Poller& poller);
  void RunPosted() PLAIT_REQUIRES(mutex_);

  const std::unique_ptr<EventLoop> loop_;
  const Doorbell doorbell_;
  std::thread thread_;
  std::atomic<int> contenders_{0};  // Threads that wait for the mutex. Publishes nothing.

  Mutex mutex_;  // Held for a turn. It also guards whatever the tasks use.
  Fifo<std::function<void()>> posted_ PLAIT_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> deferred_ PLAIT_GUARDED_BY(mutex_);
  TimePoint asleep_until_ PLAIT_GUARDED_BY(mutex_) = TimePoint::min();
  bool restless_ PLAIT_GUARDED_BY(mutex_) = false;
  bool stopping_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait
