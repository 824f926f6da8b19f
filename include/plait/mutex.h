// For Plait's own code: a mutex that says what it guards, in a form that clang checks.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#ifdef __clang__
#define PLAIT_THREAD_SAFETY(attribute) __attribute__((attribute))
#else
#define PLAIT_THREAD_SAFETY(attribute)
#endif
#define PLAIT_GUARDED_BY(mutex) PLAIT_THREAD_SAFETY(guarded_by(mutex))
#define PLAIT_REQUIRES(mutex) PLAIT_THREAD_SAFETY(requires_capability(mutex))
#define PLAIT_ACQUIRES(...) PLAIT_THREAD_SAFETY(acquire_capability(__VA_ARGS__))
#define PLAIT_RELEASES(...) PLAIT_THREAD_SAFETY(release_capability(__VA_ARGS__))
#define PLAIT_SCOPED_LOCK PLAIT_THREAD_SAFETY(scoped_lockable)
// For code that takes a lock in one function and gives it back in another, as around fork.
#define PLAIT_UNCHECKED PLAIT_THREAD_SAFETY(no_thread_safety_analysis)

namespace plait::internal {

class PLAIT_THREAD_SAFETY(capability("mutex")) Mutex {
 public:
  void lock() PLAIT_ACQUIRES() { mutex_.lock(); }
  void unlock() PLAIT_RELEASES() { mutex_.unlock(); }
  bool try_lock() PLAIT_THREAD_SAFETY(try_acquire_capability(true)) { return mutex_.try_lock(); }
  // For a callback that runs under the lock, which the analysis cannot see.
  void AssertHeld() const PLAIT_THREAD_SAFETY(assert_capability(this)) {}

 private:
  friend class Condition;
  std::mutex mutex_;
};

class PLAIT_SCOPED_LOCK MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) PLAIT_ACQUIRES(mutex) : lock_(mutex) {}
  ~MutexLock() PLAIT_RELEASES() = default;

  void lock() PLAIT_ACQUIRES() { lock_.lock(); }
  void unlock() PLAIT_RELEASES() { lock_.unlock(); }

 private:
  std::unique_lock<Mutex> lock_;
};

class Condition {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // It may return for no reason, and returns false if the time has come.
  bool Wait(Mutex& mutex, Time until = Time::max()) PLAIT_REQUIRES(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    bool in_time = true;
    if (until == Time::max()) {
      condition_.wait(lock);
    } else {
      in_time = condition_.wait_until(lock, until) == std::cv_status::no_timeout;
    }
    lock.release();
    return in_time;
  }
  void notify_one() { condition_.notify_one(); }
  void notify_all() { condition_.notify_all(); }

 private:
  std::condition_variable condition_;
};

}  // namespace plait::internal
