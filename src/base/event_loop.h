// The real scheduler: tasks, timers and descriptor readiness over epoll.
#pragma once

#include <memory>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/fd.h"
#include "base/mutex.h"
#include "base/timer_queue.h"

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
  // It needs the loop's thread.
  void Run(const std::function<void()>& task) override;
  TimerId After(Duration delay, std::function<void()> task) override {
    return timers_.Add(Later(Now(), delay), std::move(task));
  }
  void Cancel(TimerId timer) override { timers_.Cancel(timer); }

  // Calls `ready` while `fd` is readable, hung up or, if asked, writable; sometimes spuriously.
  // Replaces an earlier watch. Only from the loop's own tasks, like Unwatch.
  void Watch(int fd, bool writable, std::function<void()> ready);
  void Unwatch(int fd);

  // Runs what is due, after waiting at most `timeout` for something to be.
  void RunOnce(Duration timeout);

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

  TimerQueue timers_;
  std::unordered_map<int, std::function<void()>> watches_;
};

}  // namespace plait
