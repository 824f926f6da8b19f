// The progress loop of a rank's collective executor.
//
// Whoever waits for a call drives the executor, so a blocking call runs on its caller's thread. The
// loop's own thread drives only while nobody else does and there is work: calls that nobody waits
// for, or links that a peer needs read. Drivers spin only if every local rank has a core.
//
// Promises are kept, and tensors dropped, outside the mutex. No driver runs a callback: that is for
// the CallbackRunner that comes with the call.
#pragma once

#include "base/core_balancer.h"
#include "collective/engine/executor.h"
#include "node/progress_loop.h"

namespace plait {

class ProgressEngine final : public Producer,
                             private ProgressLoop,
                             public std::enable_shared_from_this<ProgressEngine> {
 public:
  struct Options {
    bool may_spin = false;
    bool may_hop = false;  // Whether the job is small and on one host, for CoreBalancer.
    int threads = 1;  // For its Team, while a caller waits. Otherwise the cores are the program's.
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
  Future<Survivors> BeginShrinking(GroupState& group, Intent intent);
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
  void Post(JobEvent event);

  // How long to wait for other ranks in closing.
  struct Linger {
    Duration limit;
    std::function<bool()> give_up;
  };
  // Waits for the group's sends in flight, which their callers may have dropped.
  void AwaitSends(GroupState& group, const Linger& patience);
  // Executor::Close, until the calls have ended. Returns Mailbox::BufferedTo.
  std::vector<int> Close(GroupState& group, std::string_view reason, bool last);
  // Waits for the system to deliver what has been sent to these ranks of the job.
  void AwaitDelivery(const std::vector<int>& peers, const Linger& patience);
  // After the last Close: does that for all, and ends the links and the thread. Once only.
  void Disconnect(const Linger& patience);

 private:
  // Holds the mutex, and has taken the mail.
  class PLAIT_SCOPED_LOCK Entry {
   public:
    explicit Entry(ProgressEngine& engine) PLAIT_ACQUIRES(engine.mutex_) : mutex_(engine.mutex_) {
      engine.Enter();
      engine.RunMail();
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() PLAIT_RELEASES() { mutex_.unlock(); }

   private:
    Mutex& mutex_;
  };

  bool Step(bool glance) override PLAIT_REQUIRES(mutex_);
  bool HasWork() override PLAIT_REQUIRES(mutex_) {
    return executor_->detached_in_flight() > 0 || executor_->peers().has_chores() || draining();
  }
  TimePoint PrepareToSleep(std::vector<Link*>& links) override PLAIT_REQUIRES(mutex_);
  void RunTimers(TimePoint now) override PLAIT_REQUIRES(mutex_) { executor_->RunTimers(now); }
  void BeforeYielding(TimePoint now) override PLAIT_REQUIRES(mutex_);

  void OnBell();
  void Complete(Operation* operation) PLAIT_REQUIRES(mutex_);
  std::optional<CancellationScope::Token> WatchScope(Operation& operation) PLAIT_REQUIRES(mutex_);
  // Drives in slices, after each of which `done` is asked even if nothing has moved.
  template <typename Done>
  void DriveWith(const Linger& patience, Duration slice, Done done) PLAIT_REQUIRES(mutex_);
  bool RunFastPath(GroupState& group, Call& call) PLAIT_REQUIRES(mutex_);
  bool SendAtOnce(GroupState& group, const Call& call) PLAIT_REQUIRES(mutex_);
  void AttendCall(Operation& call, bool first, Waiter& waiter, TimePoint now)
      PLAIT_REQUIRES(mutex_);
  Status Refused(const GroupState& group, Status error) PLAIT_REQUIRES(mutex_);
  bool draining() const PLAIT_REQUIRES(mutex_) { return drain_until_ != kNever; }

  const Options options_;
  const Pace callers_pace_;
  const std::uint32_t fork_depth_;
  const Future<> succeeded_ = Future<>::Ready({});
  std::atomic<bool> rung_{false};  // By an accelerator. It publishes what has ended there.

  std::unique_ptr<Executor> executor_ PLAIT_GUARDED_BY(mutex_);
  TimePoint drain_until_ PLAIT_GUARDED_BY(mutex_) = kNever;  // That if no peer has asked for it.
  unsigned steps_ PLAIT_GUARDED_BY(mutex_) = 0;
  // Of the last wait that ran out of time, so that one made in slices does not spin anew in each.
  std::uint64_t helped_ticket_ PLAIT_GUARDED_BY(mutex_) = 0;
  TimePoint helped_idle_since_ PLAIT_GUARDED_BY(mutex_) = kNever;
  CoreBalancer balancer_ PLAIT_GUARDED_BY(mutex_);
  unsigned fast_path_yields_ PLAIT_GUARDED_BY(mutex_) = 0;
};

}  // namespace plait
