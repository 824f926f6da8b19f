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
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "base/core_balancer.h"
#include "base/fd.h"
#include "collective/executor.h"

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
  struct Patience {
    Duration limit;
    std::function<bool()> give_up;
  };
  // Waits for the group's sends in flight, which their callers may have dropped.
  void AwaitSends(GroupState& group, const Patience& patience);
  // Executor::Close, until the calls have ended. Returns Mailbox::BufferedTo.
  std::vector<int> Close(GroupState& group, std::string_view reason, bool last);
  // Waits for the system to deliver what has been sent to these ranks of the node.
  void AwaitDelivery(const std::vector<int>& peers, const Patience& patience);
  // After the last Close: does that for all, and ends the links and the thread. Once only.
  void Disconnect(const Patience& patience);

 private:
  using Lock = std::unique_lock<std::mutex>;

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

  Lock Enter(bool background = false);
  void GiveWay(Lock& lock, bool background);
  void Leave();
  void OnBell();
  void TakeMail();
  bool Step(Lock& lock, bool may_glance = true);
  void Complete(Lock& lock, Operation* operation);
  std::optional<CancellationScope::Token> WatchScope(Operation& operation);
  template <typename Done>
  TimePoint Drive(Lock& lock, Waiter waiter, Done done);  // Returns since when nothing has moved.
  // Drives in slices, after each of which `done` is asked even if nothing has moved.
  template <typename Done>
  void DriveWith(Lock& lock, const Patience& patience, Duration slice, Done done);
  bool RunFastPath(GroupState& group, Call& call);
  bool Pause(Lock& lock, Waiter& waiter, bool moved);
  void AttendCall(Lock& lock, Waiter& waiter, TimePoint now);
  Status Refused(Lock& lock, const GroupState& group, Status error);
  void Sleep(Lock& lock, const Waiter& waiter);
  void WakeSleeper();
  bool draining() const { return drain_until_ != kNever; }
  bool Unattended() const {
    return waiters_ == 0 && !stopping_ &&
           (executor_->detached_in_flight() > 0 || executor_->peers().has_chores() || draining());
  }
  void RouseProgressThread();
  void RunInBackground();

  const Options options_;
  Doorbell doorbell_;  // Wakes the thread in poll(2). Closed by Disconnect.
  const std::uint32_t fork_depth_;

  std::mutex mail_mutex_;  // Guards the next four.
  std::vector<NodeEvent> mail_;
  bool rung_ = false;  // By an accelerator, which may do so even after the call has ended.
  bool disconnected_ = false;
  bool roused_ = false;
  std::condition_variable rousing_;    // For the progress thread.
  std::atomic<bool> has_mail_{false};  // Publishes nothing: it only says to take mail_mutex_.

  // These three publish nothing.
  std::atomic<int> contenders_{0};  // Threads that wait for mutex_, so that a spinner lets go.
  std::atomic<int> callers_{0};     // Those of them for which even a busy driver does.
  std::atomic<unsigned> callers_let_in_{0};
  std::mutex mutex_;  // Guards all below.
  std::unique_ptr<Executor> executor_;
  int waiters_ = 0;    // Threads that drive, other than the progress thread.
  int followers_ = 0;  // Threads that wait on changed_.
  bool sleeping_ = false;
  bool sleeper_woken_ = false;
  bool stopping_ = false;
  TimePoint drain_until_ = kNever;  // That value means that no peer has asked for it.
  unsigned steps_ = 0;
  std::condition_variable changed_;  // A call finished, or a thread stopped driving.
  // Of the last wait that ran out of time, so that one made in slices does not spin anew in each.
  std::uint64_t helped_ticket_ = 0;
  TimePoint helped_idle_since_ = kNever;
  CoreBalancer balancer_;
  unsigned fast_path_yields_ = 0;
  std::vector<int> armed_;
  std::vector<pollfd> watches_;
  std::thread progress_thread_;
};

}  // namespace plait
