#include "collective/engine/progress_engine.h"

#include <sched.h>

#include <algorithm>

#include "base/cores.h"
#include "bootstrap/launcher_report.h"

namespace plait {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// Since the last progress. Waking from sleep costs tens of microseconds, so a caller, which has
// nothing else to do, stays awake for many times that. The progress thread takes its time from the
// program's own work, and never yields: that would put it behind a whole time slice.
constexpr Duration kSpinTime = microseconds(30);
constexpr Duration kYieldTime = microseconds(2000);
constexpr Duration kBackgroundSpinTime = microseconds(20);

constexpr Duration kInterruptPeriod = milliseconds(50);

// Of the steps of a driver whose calls are all in one group, one in so many looks at every link.
constexpr unsigned kStepsPerFullPoll = 16;
// How long all links are read and kept free after a DrainRequest.
constexpr Duration kDrainTime = milliseconds(20);

thread_local int completions = 0;

void NoteBlame(const Status& error, const GroupState& group) {
  if (!error.ranks().empty() && std::ranges::count(error.ranks(), group.rank) == 0) {
    ReportFailureOfAnotherRank();
  }
}

Status TakeOutcome(Operation& operation) {
  NoteBlame(operation.outcome, operation.group());
  return std::move(operation.outcome);
}

}  // namespace

ProgressEngine::ProgressEngine(std::unique_ptr<Executor> executor, Doorbell doorbell,
                               Options options)
    : ProgressLoop(std::move(doorbell),
                   options.may_spin ? Pace{kBackgroundSpinTime, kBackgroundSpinTime} : Pace()),
      options_(std::move(options)),
      callers_pace_{options_.may_spin ? kSpinTime : Duration(), kYieldTime},
      fork_depth_(fork_depth.load(std::memory_order_relaxed)),
      executor_(std::move(executor)) {}

// Its thread preempts nobody: neither the program's own work, nor a caller that is about to wait
// and so to do this thread's.
Status ProgressEngine::StartProgressThread() {
  MutexLock lock(mutex_);
  executor_->SetBell([weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->OnBell();
  });
  lock.unlock();
  return StartThread("plait-progress", shared_from_this(), true);
}

void ProgressEngine::Post(JobEvent event) {
  Mail([this, event = std::make_shared<JobEvent>(std::move(event))] {
    mutex_.AssertHeld();
    if (std::holds_alternative<DrainRequest>(*event))
      drain_until_ = SystemClock().Now() + kDrainTime;
    executor_->Handle(std::move(*event));
  });
}

// An accelerator may ring even after the call has ended.
void ProgressEngine::OnBell() {
  if (rung_.exchange(true)) return;
  const auto answer = [this] {
    mutex_.AssertHeld();
    rung_.exchange(false);
    executor_->OnBell();
  };
  Mail(answer, false);
}

bool ProgressEngine::Step(bool glance) {
  RunMail();
  const std::uint64_t finished = executor_->finished_count();
  if (draining()) {
    executor_->peers().MakeRoom();
    glance = false;
    if (SystemClock().Now() >= drain_until_) drain_until_ = kNever;
  }
  executor_->peers().team().set_threads(attended() ? options_.threads : 1);
  bool moved = executor_->Poll(glance && ++steps_ % kStepsPerFullPoll != 0);
  if (moved) WakeSleeper();
  if (executor_->finished_count() != finished) WakeFollowers();
  while (Operation* operation = executor_->TakeFinished()) {
    Complete(operation);
    moved = true;
  }
  return moved;
}

void ProgressEngine::Complete(Operation* operation) {
  std::unique_ptr<Operation::Detached> detached = operation->TakeDetached();
  Status outcome = TakeOutcome(*operation);
  const int source = operation->transfer().peer();
  executor_->Recycle(operation);
  ++completions;
  mutex_.unlock();
  if (detached->watch) detached->options.cancellation->TryDeregister(*detached->watch);
  std::optional<Promise<>> promise = std::move(detached->promise);
  std::optional<Promise<int>> source_promise = std::move(detached->source_promise);
  detached.reset();
  if (source_promise) source_promise->Set(outcome.ok() ? Result(source) : Result<int>(outcome));
  if (promise) promise->Set(std::move(outcome));
  --completions;
  mutex_.lock();
}

TimePoint ProgressEngine::PrepareToSleep(std::vector<Link*>& links) {
  const PeerTable& peers = executor_->peers();
  for (const int peer : peers.open()) links.push_back(peers.link(peer));
  return std::min(drain_until_, executor_->next_timer());
}

void ProgressEngine::BeforeYielding(TimePoint now) {
  if (options_.may_hop) balancer_.Balance(executor_->peers().cpus(), executor_->rank(), now);
}

void ProgressEngine::AttendCall(Operation& call, bool first, Waiter& waiter, TimePoint now) {
  if (first) {
    executor_->NoteAwaited(call);
    executor_->StartClock(call, now);
    WakeSleeper();
    if (options_.interrupted) waiter.wake_by = now + kInterruptPeriod;
  }
  if (now < waiter.wake_by) return;
  mutex_.unlock();
  const bool interrupted = options_.interrupted();
  mutex_.lock();
  waiter.wake_by = interrupted ? kNever : now + kInterruptPeriod;
  if (interrupted) executor_->Cancel(call, "was interrupted in");
}

std::optional<CancellationScope::Token> ProgressEngine::WatchScope(Operation& operation) {
  const std::optional<CancellationScope::Token> token =
      operation.call().options->cancellation->Register(
          [weak = weak_from_this(), ticket = executor_->Ticket(operation)] {
            if (const auto self = weak.lock()) self->Cancel(ticket);
          });
  if (!token) executor_->Cancel(operation, "cancelled");
  return token;
}

// It keeps the lock and runs no timer, so it must give up soon.
bool ProgressEngine::RunFastPath(GroupState& group, Call& call) {
  constexpr int kMostSpins = 1024;
  constexpr int kMostYields = 8;
  constexpr unsigned kYieldsPerBalance = 64;
  constexpr int kMostSpinsInCrowd = 64;
  int spins = 0;
  int yields = 0;
  return executor_->TryFastPath(group, call, [&](const auto& path) {
    mutex_.AssertHeld();
    // Yielding to a rank that waits for the same others would only cost two switches.
    if (options_.may_spin || (spins < kMostSpinsInCrowd && path.AwaitsOnlyOtherCpus())) {
      RelaxCpu();
      return ++spins < kMostSpins;
    }
    // Now and then the long way is taken, on which the ranks are balanced.
    if (++fast_path_yields_ % kYieldsPerBalance == 0) return false;
    const TimePoint now = SystemClock().Now();
    if (!yielder_.Pays(now)) return false;
    sched_yield();
    yielder_.Count(now, SystemClock().Now(), yields == 0);
    return ++yields < kMostYields && contenders_.load(std::memory_order_relaxed) == 0;
  });
}

bool ProgressEngine::SendAtOnce(GroupState& group, const Call& call) {
  if (!executor_->TrySend(group, call)) return false;
  if (++steps_ % kStepsPerFullPoll == 0 || executor_->in_flight() > 0) Step(false);
  Leave();
  return true;
}

Status ProgressEngine::Run(GroupState& group, Call call, int* source) {
  const Entry entry(*this);
  if (!draining() && RunFastPath(group, call)) {
    if (source != nullptr) *source = call.root;
    if (executor_->peers().has_chores()) Leave();
    return {};
  }
  if (SendAtOnce(group, call)) return {};
  const Result<Operation*> submitted = executor_->Submit(group, call, nullptr);
  if (!submitted.ok()) return Refused(group, submitted.status());
  Operation* operation = *submitted;
  std::optional<CancellationScope::Token> watch;
  if (call.options->cancellation) watch = WatchScope(*operation);
  Drive(
      {callers_pace_}, [&] { return operation->phase() == Operation::Phase::kDone; },
      [&, first = true](Waiter& waiter, TimePoint now) mutable {
        mutex_.AssertHeld();
        AttendCall(*operation, std::exchange(first, false), waiter, now);
      });
  if (watch) call.options->cancellation->TryDeregister(*watch);
  if (source != nullptr) *source = operation->transfer().peer();
  Status outcome = TakeOutcome(*operation);
  executor_->Recycle(operation);
  return outcome;
}

template <typename T>
Future<T> ProgressEngine::Start(GroupState& group, const Call& call,
                                std::shared_ptr<CallbackRunner> runner) {
  const Entry entry(*this);
  if constexpr (std::is_void_v<T>) {
    if (SendAtOnce(group, call)) return succeeded_;
  }
  auto made = std::make_unique<Operation::Detached>();
  Operation::Detached& detached = *made;
  const Result<Operation*> submitted = executor_->Submit(group, call, std::move(made));
  if (!submitted.ok()) return Future<T>::Ready(Refused(group, submitted.status()));
  auto& promise =
      std::get<std::optional<Promise<T>>&>(std::tie(detached.promise, detached.source_promise));
  Future<T> future =
      promise.emplace(weak_from_this(), executor_->Ticket(**submitted), std::move(runner)).future();
  if (call.options->cancellation) detached.watch = WatchScope(**submitted);
  // The signature leaves at once, and a small call whose peers are there ends without a thread hop.
  Step(true);
  Leave();
  return future;
}

template Future<> ProgressEngine::Start(GroupState&, const Call&, std::shared_ptr<CallbackRunner>);
template Future<int> ProgressEngine::Start(GroupState&, const Call&,
                                           std::shared_ptr<CallbackRunner>);

Status ProgressEngine::Refuse(GroupState& group, std::string_view kind, const Status& cause,
                              std::string_view key) {
  const Entry entry(*this);
  return Refused(group, executor_->Refuse(group, kind, cause, key));
}

Status ProgressEngine::Refused(const GroupState& group, Status error) {
  Step(true);
  Leave();
  NoteBlame(error, group);
  return error;
}

void ProgressEngine::Abort(GroupState& group, std::string_view reason) {
  const Entry entry(*this);
  executor_->Abort(group, reason);
  Leave();
}

std::shared_ptr<GroupState> ProgressEngine::AddSubgroup(GroupState& parent, const std::string& name,
                                                        std::span<const int> ranks,
                                                        Duration timeout) {
  const Entry entry(*this);
  Leave();
  return executor_->AddSubgroup(parent, name, ranks, timeout);
}

Future<Survivors> ProgressEngine::BeginShrinking(GroupState& group, Intent intent) {
  const Entry entry(*this);
  Future<Survivors> survivors = executor_->BeginShrinking(group, std::move(intent));
  Leave();
  return survivors;
}

Status ProgressEngine::FailureOf(const GroupState& group) {
  const Entry entry(*this);
  Leave();
  return Executor::FailureOf(group);
}

void ProgressEngine::Report(bool own, Duration patience, Activity& activity) {
  const TimePoint until = SystemClock().Now() + patience;
  contenders_.fetch_add(1, std::memory_order_relaxed);
  for (unsigned tries = 1;; ++tries) {
    if (mutex_.try_lock()) {
      executor_->Report(own, activity);
      mutex_.unlock();
      break;
    }
    if (SystemClock().Now() >= until) break;
    if (tries % 256 == 0) sched_yield();
  }
  contenders_.fetch_sub(1, std::memory_order_relaxed);
}

void ProgressEngine::Help(std::uint64_t ticket, TimePoint until) {
  if (fork_depth_ != fork_depth.load(std::memory_order_relaxed)) return;
  const Entry entry(*this);
  const TimePoint idle_since = ticket == helped_ticket_ ? helped_idle_since_ : kNever;
  const auto call = [&] {
    mutex_.AssertHeld();
    return executor_->Find(ticket);
  };
  helped_idle_since_ = Drive(
      {callers_pace_, until, idle_since}, [&] { return call() == nullptr; },
      [&](Waiter& /*waiter*/, TimePoint /*now*/) {
        mutex_.AssertHeld();
        if (const Operation* helped = call()) executor_->NoteAwaited(*helped);
      });
  helped_ticket_ = ticket;
}

void ProgressEngine::Cancel(std::uint64_t ticket) {
  if (fork_depth_ != fork_depth.load(std::memory_order_relaxed)) return;
  const Entry entry(*this);
  if (Operation* operation = executor_->Find(ticket)) executor_->Cancel(*operation, "cancelled");
  Leave();
}

void ProgressEngine::ExpireAfter(std::uint64_t ticket, Duration timeout) {
  if (fork_depth_ != fork_depth.load(std::memory_order_relaxed)) return;
  const Entry entry(*this);
  if (Operation* operation = executor_->Find(ticket)) {
    executor_->SetDeadline(*operation, SystemClock().Now(), timeout);
  }
  Leave();
}

bool ProgressEngine::Completing() { return completions > 0; }

template <typename Done>
void ProgressEngine::DriveWith(const Linger& patience, Duration slice, Done done) {
  if (done()) return;
  TimePoint now = SystemClock().Now();
  const TimePoint until = Later(now, patience.limit);
  TimePoint next_check = now + kInterruptPeriod;
  for (TimePoint idle_since = kNever; !done() && now < until; now = SystemClock().Now()) {
    if (now >= next_check) {
      next_check = now + kInterruptPeriod;
      mutex_.unlock();
      const bool given_up = patience.give_up && patience.give_up();
      Enter();
      if (given_up) return;
    }
    idle_since = Drive({callers_pace_, std::min(until, now + slice), idle_since}, done);
  }
}

void ProgressEngine::AwaitSends(GroupState& group, const Linger& patience) {
  const Entry entry(*this);
  DriveWith(patience, kInterruptPeriod, [&] {
    mutex_.AssertHeld();
    return !executor_->DeclineOffers(group);
  });
}

std::vector<int> ProgressEngine::Close(GroupState& group, std::string_view reason, bool last) {
  const Entry entry(*this);
  executor_->Close(group, reason, last);
  Drive({callers_pace_}, [&] {
    mutex_.AssertHeld();
    return group.in_flight == 0 && !executor_->has_finished();
  });
  executor_->Remove(group);
  return group.mailbox.BufferedTo();
}

// Closing a socket that has unread data resets it, and drops what the system has yet to send.
void ProgressEngine::AwaitDelivery(const std::vector<int>& peers, const Linger& patience) {
  const Entry entry(*this);
  const auto draining = std::bind_front(&PeerTable::Draining, &executor_->peers());
  DriveWith(patience, microseconds(200), [&] { return std::ranges::none_of(peers, draining); });
}

void ProgressEngine::Disconnect(const Linger& patience) {
  Enter();
  const std::vector<int> open = executor_->peers().open();
  // The owner of a tensor that closes the group may be running on that thread, or holding it up.
  StopThread(!Completing());
  mutex_.unlock();
  AwaitDelivery(open, patience);
  const Entry entry(*this);
  Shut();
  executor_->Disconnect();
}

}  // namespace plait
