// Decides which thread polls the links, and which runs the work that they bring.
//
// Waking a thread takes longer than a small call. So a caller polls for its own result, and a
// thread of the pool that finds a request runs it. One thread at a time polls, and the others
// sleep, each on its own. A standby thread looks in every 0.1 to 1 ms. If the links or the queue
// are left unattended, as during a long request, it wakes another thread of the pool.
#pragma once

#include <unordered_map>

#include "calls/work_queue.h"
#include "node/progress_loop.h"

namespace plait::calls {

// Thread-safe.
class Dispatcher : protected ProgressLoop {
 public:
  // For the threads of the pool, which the program starts: one at first, and another whenever
  // Work::needs_thread says so. It also ends the thread's previous work. Gives nothing once it has
  // stopped, or if there is none and it must not `wait`.
  std::optional<Work> Next(bool wait);

 protected:
  // Whatever a thread waits for. Two things may share one.
  using Topic = std::uint64_t;

  // Holds the mutex, and then sees to it that new work is run.
  class PLAIT_SCOPED_LOCK Visit {
   public:
    explicit Visit(Dispatcher& dispatcher) PLAIT_ACQUIRES(dispatcher.mutex_);
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit() PLAIT_RELEASES() PLAIT_UNCHECKED;

   private:
    Dispatcher& dispatcher_;
  };

  Dispatcher(Doorbell doorbell, int threads)
      : ProgressLoop(std::move(doorbell), {}), queue_(threads) {}

  // Moves what can be moved, and returns whether anything did.
  virtual bool PollLinks() PLAIT_REQUIRES(mutex_) = 0;
  virtual void ListLinks(std::vector<Link*>& links) PLAIT_REQUIRES(mutex_) = 0;
  // Runs at the times given to WakeAt, and returns the next.
  virtual TimePoint OnTime(TimePoint now) PLAIT_REQUIRES(mutex_) = 0;
  // The last step before a thread gets its work.
  virtual void OnTaken(Work& work) PLAIT_REQUIRES(mutex_) = 0;

  Status Start();
  // Wakes every thread, and returns when none polls any more.
  void Stop();
  bool stopped() const PLAIT_REQUIRES(mutex_) { return stopped_; }

  void Enqueue(Lane lane, Work work) PLAIT_REQUIRES(mutex_);
  const WorkQueue& queue() const PLAIT_REQUIRES(mutex_) { return queue_; }
  void WakeAt(TimePoint due) PLAIT_REQUIRES(mutex_);
  // Says that something was sent. With a `backlog`, the links must be polled to send the rest.
  void AfterSending(bool backlog) PLAIT_REQUIRES(mutex_);
  // Polls once, unless somebody does or has just done so.
  void Glance() PLAIT_REQUIRES(mutex_);

  // Returns `done`. An `eager` wait polls the links itself for a moment. Others leave that to the
  // pool, so that a main thread that waits for hours does not stand between it and its requests.
  bool Await(Topic topic, const std::function<bool()>& done, TimePoint until, bool eager)
      PLAIT_REQUIRES(mutex_);
  void Notify(Topic topic) PLAIT_REQUIRES(mutex_);
  // Is notified when the last work in Lane::kOwn has ended.
  static constexpr Topic kAnyChange = 0;

 private:
  // Each gives way to those after it.
  enum class Poller : std::uint8_t { kNobody, kStandby, kPool, kCaller };

  class Sleeper {
   public:
    void Sleep(TimePoint until);
    void Wake();

   private:
    Mutex mutex_;
    Condition condition_;
    bool woken_ PLAIT_GUARDED_BY(mutex_) = false;
  };

  bool Step(bool glance) override PLAIT_REQUIRES(mutex_);
  bool HasWork() override { return false; }
  TimePoint PrepareToSleep(std::vector<Link*>& links) override PLAIT_REQUIRES(mutex_);
  void RunTimers(TimePoint now) override PLAIT_REQUIRES(mutex_);

  template <typename Done>
  void PollAs(Poller poller, TimePoint until, Done done) PLAIT_REQUIRES(mutex_);
  void DisplaceBelow(Poller poller) PLAIT_REQUIRES(mutex_);
  void Rest(Sleeper& sleeper, TimePoint until) PLAIT_REQUIRES(mutex_);
  // Returns whether a thread of the pool is on its way.
  bool WakeThreads(std::size_t count) PLAIT_REQUIRES(mutex_);
  void Dispatch() PLAIT_REQUIRES(mutex_);
  void StandBy();

  WorkQueue queue_ PLAIT_GUARDED_BY(mutex_);
  bool has_new_work_ PLAIT_GUARDED_BY(mutex_) = false;
  std::uint64_t taken_ PLAIT_GUARDED_BY(mutex_) = 0;
  int threads_ PLAIT_GUARDED_BY(mutex_) = 1;
  std::vector<Sleeper*> idle_ PLAIT_GUARDED_BY(mutex_);
  std::size_t waking_ PLAIT_GUARDED_BY(mutex_) = 0;

  Poller poller_ PLAIT_GUARDED_BY(mutex_) = Poller::kNobody;
  bool displaced_ PLAIT_GUARDED_BY(mutex_) = false;
  bool dozing_ PLAIT_GUARDED_BY(mutex_) = false;  // The poller is in poll(2).
  TimePoint polled_at_ PLAIT_GUARDED_BY(mutex_);
  TimePoint due_ PLAIT_GUARDED_BY(mutex_) = kNever;
  std::vector<Sleeper*> successors_ PLAIT_GUARDED_BY(mutex_);  // Callers that want to poll.
  std::unordered_multimap<Topic, Sleeper*> waiting_ PLAIT_GUARDED_BY(mutex_);

  std::thread standby_thread_;
  Sleeper standby_;
  bool standby_parked_ PLAIT_GUARDED_BY(mutex_) = false;
  bool stopped_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait::calls
