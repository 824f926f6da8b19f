// The real scheduler: tasks, timers and descriptor readiness over epoll.
#pragma once

#include <map>
#include <memory>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"
#include "base/mutex.h"

namespace plait {

// Starts a named thread that takes no asynchronous signals, which belong to the program.
Result<std::thread> StartThread(const char* name, std::function<void()> body);

// Either call RunOnce from one thread, or Start it on a thread of its own.
class EventLoop final : public Scheduler {
 public:
  static Result<std::unique_ptr<EventLoop>> Create();
  EventLoop(Fd epoll, Doorbell doorbell);
  ~EventLoop() override;

  TimePoint Now() const override { return SystemClock().Now(); }
  void Post(std::function<void()> task) override;
  TimerId After(Duration delay, std::function<void()> task) override;
  void Cancel(TimerId timer) override;

  // Calls `ready` while `fd` is readable, hung up or, if asked, writable; sometimes spuriously.
  // Replaces an earlier watch. Only from the loop's own tasks, like Unwatch.
  void Watch(int fd, bool writable, std::function<void()> ready);
  void Unwatch(int fd);

  // Runs what is due, after waiting at most `timeout` for something to be.
  void RunOnce(Duration timeout);

  // For a caller that sleeps by itself: RunOnce has work when this is readable or that time is
  // past.
  int fd() const { return epoll_.get(); }
  TimePoint next_due() const { return timers_.empty() ? kNever : timers_.begin()->first.first; }

  Status Start(const char* thread_name);
  // Runs what was posted, then ends the thread. The caller may then use the loop as its own.
  void Stop();

 private:
  Fd epoll_;
  Doorbell doorbell_;
  std::thread thread_;
  bool stopping_ = false;

  Mutex mutex_;
  std::vector<std::function<void()>> posted_ PLAIT_GUARDED_BY(mutex_);

  TimerId last_timer_ = 0;
  std::map<std::pair<TimePoint, TimerId>, std::function<void()>> timers_;
  std::unordered_map<TimerId, TimePoint> timer_due_;
  std::unordered_map<int, std::function<void()>> watches_;
};

}  // namespace plait
