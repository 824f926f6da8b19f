// The threads around an executor, and how they wait.
//
// Whoever waits for a call drives the executor, so a blocking call runs on its caller's thread. A
// progress thread drives only while nobody else does and there is work: calls that nobody waits
// for, or links that a peer needs read. A driver with nothing to do spins briefly if every local
// rank has a core, then yields, then sleeps in poll(2) on the links. One thread sleeps there;
// others wait for it on a condition variable.
//
// One mutex guards the executor. Promises are kept, and tensors dropped, outside it. No driver runs
// a callback: that is for the CallbackRunner that comes with the call.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "base/core_balancer.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "collective/engine/executor.h"

namespace plait {

class ProgressEngine final : public Producer, public std::enable_shared_from_this<ProgressEngine> {
 public:
  struct Options {
    bool may_spin = false;
    bool may_hop = false;  // Whether the job is small and on one host, for CoreBalancer.
    std::function<bool()> interrupted;
  };

  ProgressEngine(std::unique_ptr<Executor> executor, Doorbell doorbell, Options options);

  Status StartProgressThread();

  // All of these are thread-safe.
  // A receive that succeeds notes its sender in `source`.
  Status Run(GroupState& group, Call call, int* source = nullptr);
  // T is int for a receive, which gives its sender, and else void.
  template <typename T>
  Future<T> Start(GroupState& group, const Call& call, std::shared_ptr<CallbackRunner> runner);
  Status Refuse(GroupState& group, std::string_view kind, const Status& cause,
                std::string_view key);
  void Abort(GroupState& group, std::string_view reason);
  std::shared_ptr<GroupState> AddSubgroup(GroupState& parent, const std::string& name,
                                          std::span<const int> ranks, Duration timeout);
  Future<Survivors> BeginShrinking(GroupState& group, Addresses next);
  Status FailureOf(const GroupState& group);
  // Executor::Report, unless the executor stays busy for longer than `patience`.
  void Report(bool own, Duration patience, Activity& activity);
  void Help(std::uint64_t ticket, TimePoint until) override;
  void Cancel(std::uint64_t ticket) override;
  void ExpireAfter(std::uint64_t ticket, Duration timeout) override;
  // Whether this thread is dropping a call's tensors, whose owners may do anything, and has yet to
  // keep the call's promise.
  static bool Completing();
  // Never waits for the executor, so liveness cannot be held up by a long copy.
  void Post(NodeEvent event);

  // How long to wait for other ranks in closing.
  struct Linger {
    Duration limit;
    std::function<bool()> give_up;
  };
  // Waits for the group's sends in flight, which their callers may have dropped.
  void AwaitSends(GroupState& group, const Linger& patience);
  // Executor::Close, until the calls have ended. Returns Mailbox::BufferedTo.
  std::vector<int> Close(GroupState& group, std::string_view reason, bool last);
  // Waits for the system to deliver what has been sent to these ranks of the node.
  void AwaitDelivery(const std::vector<int>& peers, const Linger& patience);
  // After the last Close: does that for all, and ends the links and the thread. Once only.
  void Disconnect(const Linger& patience);

 private:
  // Holds the mutex, like Enter.
  class PLAIT_SCOPED_LOCK Entry {
   public:
    explicit Entry(ProgressEngine& engine) PLAIT_ACQUIRES(engine.mutex_) : mutex_(engine.mutex_) {
      engine.Enter();
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() PLAIT_RELEASES() { mutex_.unlock(); }

   private:
    Mutex& mutex_;
  };

  // One thread's state while it drives.
  struct Waiter {
    TimePoint until = kNever;
    Operation* blocking_call = nullptr;
    std::uint64_t helped_ticket = 0;
    bool background = false;
    bool clock_started = false;
    TimePoint idle_since = kNever;
    TimePoint sleep_until = TimePoint::min();  // That value means to stay awake.
    TimePoint next_interrupt_check = kNever;
  };

  // Takes the mutex, and then the mail. Those below that need it may let go of it for a while.
  void Enter(bool background = false) PLAIT_ACQUIRES(mutex_);
  void GiveWay(bool background) PLAIT_REQUIRES(mutex_);
  void Leave() PLAIT_REQUIRES(mutex_);
  void OnBell();
  void TakeMail() PLAIT_REQUIRES(mutex_);
  bool Step(bool may_glance = true) PLAIT_REQUIRES(mutex_);
  void Complete(Operation* operation) PLAIT_REQUIRES(mutex_);
  std::optional<CancellationScope::Token> WatchScope(Operation& operation) PLAIT_REQUIRES(mutex_);
  template <typename Done>
  TimePoint Drive(Waiter waiter, Done done)
      PLAIT_REQUIRES(mutex_);  // Returns since when nothing has moved.
  // Drives in slices, after each of which `done` is asked even if nothing has moved.
  template <typename Done>
  void DriveWith(const Linger& patience, Duration slice, Done done) PLAIT_REQUIRES(mutex_);
  bool RunFastPath(GroupState& group, Call& call) PLAIT_REQUIRES(mutex_);
  bool SendAtOnce(GroupState& group, const Call& call) PLAIT_REQUIRES(mutex_);
  bool Pause(Waiter& waiter, bool moved) PLAIT_REQUIRES(mutex_);
  void AttendCall(Waiter& waiter, TimePoint now) PLAIT_REQUIRES(mutex_);
  Status Refused(const GroupState& group, Status error) PLAIT_REQUIRES(mutex_);
  void Sleep(const Waiter& waiter) PLAIT_REQUIRES(mutex_);
  void WakeSleeper() PLAIT_REQUIRES(mutex_);
  bool draining() const PLAIT_REQUIRES(mutex_) { return drain_until_ != kNever; }
  bool Unattended() const PLAIT_REQUIRES(mutex_) {
    return waiters_ == 0 && !stopping_ &&
           (executor_->detached_in_flight() > 0 || executor_->peers().has_chores() || draining());
  }
  void RouseProgressThread();
  void RunInBackground();

  const Options options_;
  Doorbell doorbell_;  // Wakes the thread in poll(2). Closed by Disconnect.
  const std::uint32_t fork_depth_;

  Mutex mail_mutex_;
  std::vector<NodeEvent> mail_ PLAIT_GUARDED_BY(mail_mutex_);
  bool rung_ PLAIT_GUARDED_BY(mail_mutex_) =
      false;  // By an accelerator, which may do so even after the call has ended.
  bool disconnected_ PLAIT_GUARDED_BY(mail_mutex_) = false;
  bool roused_ PLAIT_GUARDED_BY(mail_mutex_) = false;
  Condition rousing_;                  // For the progress thread.
  std::atomic<bool> has_mail_{false};  // Publishes nothing: it only says to take mail_mutex_.

  // These three publish nothing.
  std::atomic<int> contenders_{0};  // Threads that wait for mutex_, so that a spinner lets go.
  std::atomic<int> callers_{0};     // Those of them for which even a busy driver does.
  std::atomic<unsigned> callers_let_in_{0};
  Mutex mutex_;
  std::unique_ptr<Executor> executor_ PLAIT_GUARDED_BY(mutex_);
  int waiters_ PLAIT_GUARDED_BY(mutex_) = 0;  // Threads that drive, other than the progress thread.
  int followers_ PLAIT_GUARDED_BY(mutex_) = 0;  // Threads that wait on changed_.
  bool sleeping_ PLAIT_GUARDED_BY(mutex_) = false;
  bool sleeper_woken_ PLAIT_GUARDED_BY(mutex_) = false;
  bool stopping_ PLAIT_GUARDED_BY(mutex_) = false;
  TimePoint drain_until_ PLAIT_GUARDED_BY(mutex_) =
      kNever;  // That value means that no peer has asked for it.
  unsigned steps_ PLAIT_GUARDED_BY(mutex_) = 0;
  Condition changed_;  // A call finished, or a thread stopped driving.
  // Of the last wait that ran out of time, so that one made in slices does not spin anew in each.
  std::uint64_t helped_ticket_ PLAIT_GUARDED_BY(mutex_) = 0;
  TimePoint helped_idle_since_ PLAIT_GUARDED_BY(mutex_) = kNever;
  CoreBalancer balancer_ PLAIT_GUARDED_BY(mutex_);
  unsigned fast_path_yields_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::vector<int> armed_ PLAIT_GUARDED_BY(mutex_);
  std::vector<pollfd> watches_ PLAIT_GUARDED_BY(mutex_);
  std::thread progress_thread_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait
