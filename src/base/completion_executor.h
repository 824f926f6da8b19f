// The threads on which the callbacks of futures run.
//
// Callbacks run one at a time and in order, so that the calls which they make have the same order
// on every rank. But one may block until another has run, which cannot be seen from here. So a
// running callback does not hold up those that it has added itself, nor any after `longest_turn`.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/mutex.h"

namespace plait {

// Thread-safe.
class CompletionExecutor : public std::enable_shared_from_this<CompletionExecutor> {
 public:
  explicit CompletionExecutor(Duration longest_turn = std::chrono::milliseconds(100),
                              Duration longest_idle = std::chrono::seconds(5))
      : longest_turn_(longest_turn), longest_idle_(longest_idle) {}

  // The callbacks of one owner, such as a group.
  class Queue final : public CallbackRunner, public std::enable_shared_from_this<Queue> {
   public:
    explicit Queue(std::shared_ptr<CompletionExecutor> executor) : executor_(std::move(executor)) {}

    std::function<void()> Wrap(std::function<void()> callback) override;
    // Waits until all that it has wrapped have run.
    void AwaitIdle();

   private:
    friend class CompletionExecutor;
    const std::shared_ptr<CompletionExecutor> executor_;
    std::size_t pending_ = 0;  // The executor's mutex guards it.
  };

  // Starts two threads, so that one callback can wait for another even if no more can be had. More
  // start only while all are busy and a callback waits, and end after `longest_idle` without one.
  Status Start();
  // The threads run what is queued, and end. Later callbacks run where they are sent off.
  void Stop(bool wait);

  // Whether this thread belongs to any completion executor.
  static bool InCallback();

 private:
  struct Task {
    std::function<void()> callback;
    std::shared_ptr<Queue> queue;
    std::uint64_t parent = 0;  // The task that added it, if any did.
  };
  struct Turn {
    std::uint64_t task;
    TimePoint ends;
  };

  void Post(Task task);
  void Serve();
  void Run(std::uint64_t id, Task task) PLAIT_REQUIRES(mutex_);
  // The task that may start now or, with 0, the time at which to look again.
  std::pair<std::uint64_t, TimePoint> Next() const PLAIT_REQUIRES(mutex_);
  void SeeToWaitingTasks() PLAIT_REQUIRES(mutex_);
  Status AddThread() PLAIT_REQUIRES(mutex_);
  // Waits for work. Returns false if this thread is to end instead.
  bool Idle() PLAIT_REQUIRES(mutex_);

  const Duration longest_turn_;
  const Duration longest_idle_;
  Mutex mutex_;
  std::map<std::uint64_t, Task> waiting_
      PLAIT_GUARDED_BY(mutex_);  // By a number that rises with time.
  std::set<std::pair<std::uint64_t, std::uint64_t>> children_
      PLAIT_GUARDED_BY(mutex_);                       // Of those: parent, and number.
  std::list<Turn> running_ PLAIT_GUARDED_BY(mutex_);  // The latest is last.
  std::uint64_t last_task_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::vector<std::thread> threads_ PLAIT_GUARDED_BY(mutex_);
  std::size_t serving_ PLAIT_GUARDED_BY(mutex_) = 0;  // Threads that have not left Serve.
  int timing_ PLAIT_GUARDED_BY(mutex_) = 0;           // Those of them that wait for a turn to end.
  bool stopping_ PLAIT_GUARDED_BY(mutex_) = false;
  bool stopped_ PLAIT_GUARDED_BY(mutex_) = false;  // Nobody is left to join a new thread.
  Condition work_;
  Condition ran_;
};

}  // namespace plait
