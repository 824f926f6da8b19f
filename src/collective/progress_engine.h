// The threads around an executor, and how they wait.
//
// Whoever waits for a call drives the executor, so a blocking call runs on its caller's thread. A
// progress thread drives only while calls are in flight that nobody waits for, or to take what a
// rank that leaves has sent. A driver with
// nothing to do spins briefly if every local rank has a core, then yields, then sleeps in poll(2)
// on the links. One thread sleeps there; others wait for it on a condition variable.
//
// A callback may block in a way that drives nothing, as on a future of PyTorch's. A relief thread
// then takes over, so that the call which it waits for can end.
//
// One mutex guards the executor. Promises are kept, and tensors dropped, outside it.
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
  Future<> Start(GroupState& group, const Call& call);
  Future<int> StartReceive(GroupState& group, const Call& call);
  Status Refuse(GroupState& group, std::string_view kind, const Status& cause,
                std::string_view key);
  void Abort(GroupState& group, std::string_view reason);
  void BeginShrinking(GroupState& group);
  Status FailureOf(const GroupState& group);
  // Executor::Report, unless the executor stays busy for longer than `patience`.
  void Report(bool own, Duration patience, Activity& activity);
  void Help(std::uint64_t ticket, TimePoint until) override;
  void Cancel(std::uint64_t ticket) override;
  void ExpireAfter(std::uint64_t ticket, Duration timeout) override;
  // Whether this thread is inside the callback of a future of any group.
  static bool InCallback();
  // Never waits for the executor, so liveness cannot be held up by a long copy or a callback.
  void Post(NodeEvent event);

  // Waits for the sends in flight, which their callers may have dropped, or until `give_up`.
  void AwaitSends(Duration timeout, const std::function<bool()>& give_up);
  bool has_buffered_sends();
  // Ends all calls and the threads, and returns the farewell. Once only, like Disconnect.
  std::string Shutdown(std::string_view reason);
  // Waits up to `linger`, or until `give_up`, for the system to deliver what has been sent.
  void Disconnect(Duration linger, const std::function<bool()>& give_up);

 private:
  using Lock = std::unique_lock<std::mutex>;

  // One thread's state while it drives.
  struct Waiter {
    TimePoint until = kNever;
    Operation* blocking_call = nullptr;
    bool background = false;
    bool clock_started = false;
    TimePoint idle_since = kNever;
    TimePoint sleep_until = TimePoint::min();  // That value means to stay awake.
    TimePoint next_interrupt_check = kNever;
  };

  Lock Enter();
  void Leave();
  void OnBell();
  void TakeMail();
  bool Step(Lock& lock);
  void Complete(Lock& lock, Operation* operation);
  std::optional<CancellationScope::Token> WatchScope(Operation& operation);
  template <typename Done>
  TimePoint Drive(Lock& lock, Waiter waiter, Done done);  // Returns since when nothing has moved.
  template <typename T>
  Future<T> Launch(GroupState& group, const Call& call);
  bool RunFastPath(GroupState& group, Call& call);
  bool Pause(Lock& lock, Waiter& waiter, bool moved);
  void AttendCall(Lock& lock, Waiter& waiter, TimePoint now);
  Status Refused(Lock& lock, const GroupState& group, Status error);
  void Sleep(Lock& lock, TimePoint until);
  void WakeSleeper();
  bool Unattended() const {
    return waiters_ == 0 && (executor_->detached_in_flight() > 0 || executor_->has_remains());
  }
  void RouseProgressThread();
  void RunInBackground();
  // Whether calls are in flight that a callback may be holding up.
  bool Exposed() const { return in_callbacks_ > 0 && executor_->detached_in_flight() > 0; }
  void AlertRelief();
  void Relieve();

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

  std::atomic<int> contenders_{0};  // Threads that wait for mutex_, so that a spinner lets go.
  std::mutex mutex_;                // Guards all below.
  std::unique_ptr<Executor> executor_;
  int waiters_ = 0;    // Threads that drive, other than the progress thread.
  int followers_ = 0;  // Threads that wait on changed_.
  bool sleeping_ = false;
  bool sleeper_woken_ = false;
  bool stopping_ = false;
  std::condition_variable changed_;  // A call finished, or a thread stopped driving.
  // Of the last wait that ran out of time, so that one made in slices does not spin anew in each.
  std::uint64_t helped_ticket_ = 0;
  TimePoint helped_idle_since_ = kNever;
  CoreBalancer balancer_;
  unsigned fast_path_yields_ = 0;
  std::vector<int> armed_;
  std::vector<pollfd> watches_;
  std::thread progress_thread_;

  std::size_t in_callbacks_ = 0;  // Promises that are being kept.
  std::uint64_t promises_kept_ = 0;
  int relief_at_hand_ = 0;   // Relief threads that do not drive.
  int relief_watching_ = 0;  // Those of them that are timing a callback.
  int hurried_ = 0;  // Callbacks that have started a call, and so may well be waiting for it.
  std::condition_variable alerted_;
  std::vector<std::thread> relief_threads_;
};

}  // namespace plait
