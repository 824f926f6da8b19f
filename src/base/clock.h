// Time and timers as interfaces, so that a simulator can supply its own.
#pragma once

#include <cstdint>
#include <ctime>
#include <functional>
#include <memory>

#include "plait/future.h"

namespace plait {

inline constexpr TimePoint kNever = TimePoint::max();

class Clock {
 public:
  virtual ~Clock() = default;
  virtual TimePoint Now() const = 0;
};

// The machine's monotonic clock.
const Clock& SystemClock();

// Runs tasks one at a time.
class Scheduler : public Clock {
 public:
  using TimerId = std::uint64_t;  // Never 0.

  // Thread-safe. Tasks run in the order of posting.
  virtual void Post(std::function<void()> task) = 0;
  // From another thread: the same, and waits for it.
  virtual void Run(const std::function<void()>& task) = 0;
  // Only from the scheduler's own tasks, like Cancel.
  virtual TimerId After(Duration delay, std::function<void()> task) = 0;
  virtual void Cancel(TimerId timer) = 0;
};

// Something that lives on a scheduler, and is owned from another thread.
struct DeleteOn {
  void operator()(const auto* resident) const {
    scheduler->Run([resident] { delete resident; });
  }
  Scheduler* scheduler = nullptr;
};
template <typename T>
using Resident = std::unique_ptr<T, DeleteOn>;

// One pending task, which is cancelled when this is restarted or destroyed.
class Timer {
 public:
  explicit Timer(Scheduler& scheduler) : scheduler_(scheduler) {}
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { Stop(); }

  void Start(Duration delay, std::function<void()> task) {
    Stop();
    id_ = scheduler_.After(delay, std::move(task));
  }
  void Stop() { scheduler_.Cancel(std::exchange(id_, 0)); }

 private:
  Scheduler& scheduler_;
  Scheduler::TimerId id_ = 0;
};

// `start + delay`, or kNever where that would overflow.
inline TimePoint Later(TimePoint start, Duration delay) {
  return delay >= kNever - start ? kNever : start + delay;
}

inline double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

// Negative durations count as zero.
timespec ToTimespec(Duration duration);

}  // namespace plait
