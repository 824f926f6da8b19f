// The progress loop of a client or a worker, as a scheduler that any thread can step into. Its
// logic then runs on whichever thread has news for it, with no hop to another. The loop's own
// thread sees to timers, links and what is posted from outside.
#pragma once

#include "base/fifo.h"
#include "base/timer_queue.h"
#include "node/progress_loop.h"

namespace plait {

// The links of a reactor. Only its own thread calls these.
class Poller {
 public:
  // Returns whether anything moved.
  virtual bool Poll() = 0;
  // Adds those to sleep on, which must last until the next Poll.
  virtual void ListLinks(std::vector<Link*>& links) = 0;

 protected:
  ~Poller() = default;
};

// How long a thread goes on looking, and yielding, after the last news. Waking costs tens of
// microseconds, and an answer usually comes sooner than this.
inline constexpr Duration kLinger = std::chrono::microseconds(300);

class Reactor final : public Scheduler, private ProgressLoop {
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
  explicit Reactor(Doorbell doorbell) : ProgressLoop(std::move(doorbell), {.awake = kLinger}) {}
  ~Reactor() override { Stop(); }

  TimePoint Now() const override { return SystemClock().Now(); }
  // Tasks that are posted in a turn may overtake those from outside.
  void Post(std::function<void()> task) override;
  void Run(const std::function<void()>& task) override;
  TimerId After(Duration delay, std::function<void()> task) override {
    return timers_.Add(Later(Now(), delay), std::move(task));
  }
  void Cancel(TimerId timer) override { timers_.Cancel(timer); }

  // These two only in a turn.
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
  bool Step(bool glance) override PLAIT_REQUIRES(mutex_);
  bool HasWork() override { return true; }
  TimePoint PrepareToSleep(std::vector<Link*>& links) override PLAIT_REQUIRES(mutex_);
  void RunPosted() PLAIT_REQUIRES(mutex_);
  void UnlockAndRunDeferred() PLAIT_RELEASES(mutex_);

  Poller* poller_ = nullptr;
  // The mutex is held for a turn. It also guards whatever the tasks use.
  TimerQueue timers_;
  Fifo<Task> posted_ PLAIT_GUARDED_BY(mutex_);
  std::vector<Task> deferred_ PLAIT_GUARDED_BY(mutex_);
  bool restless_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait
