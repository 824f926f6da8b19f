#include "collective/engine/progress_engine.h"

#include <sched.h>

#include <algorithm>

#include "base/cores.h"
#include "base/event_loop.h"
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
constexpr unsigned kStepsPerClockRead = 32;

constexpr Duration kInterruptPeriod = milliseconds(50);

// Of the steps of a driver whose calls are all in one group, one in so many looks at every link.
constexpr unsigned kStepsPerFullPoll = 16;
// How long all links are read and kept free after a DrainRequest.
constexpr Duration kDrainTime = milliseconds(20);

thread_local int completions = 0;

// Waking then takes an idle core if there is one, and otherwise preempts nobody: neither the
// program's own work, nor a caller that is about to wait and so to do this thread's.
void NeverPreempt() {
  const sched_param priority = {};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &priority);
}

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
    : options_(std::move(options)),
      doorbell_(std::move(doorbell)),
      fork_depth_(fork_depth.load(std::memory_order_relaxed)),
      executor_(std::move(executor)) {}

Status ProgressEngine::StartProgressThread() {
  const MutexLock lock(mutex_);
  executor_->SetBell([weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->OnBell();
  });
  Result<std::thread> thread =
      StartThread("plait-progress", [self = shared_from_this()] { self->RunInBackground(); });
  if (!thread.ok()) return thread.status();
  progress_thread_ = *std::move(thread);
  return {};
}

void ProgressEngine::Enter(bool background) {
  if (!mutex_.try_lock()) {
    contenders_.fetch_add(1, std::memory_order_relaxed);
    if (!background) callers_.fetch_add(1, std::memory_order_relaxed);
    mutex_.lock();
    contenders_.fetch_sub(1, std::memory_order_relaxed);
    if (!background) {
      callers_.fetch_sub(1, std::memory_order_relaxed);
      callers_let_in_.fetch_add(1, std::memory_order_relaxed);
    }
  }
  TakeMail();
}

// The mutex is not fair: whoever has just released it takes it again before a waiter has woken.
void ProgressEngine::GiveWay(bool background) {
  constexpr Duration kLongestWake = microseconds(500);
  const unsigned let_in = callers_let_in_.load(std::memory_order_relaxed);
  mutex_.unlock();
  const TimePoint until = SystemClock().Now() + kLongestWake;
  while (callers_let_in_.load(std::memory_order_relaxed) == let_in && SystemClock().Now() < until)
    sched_yield();
  Enter(background);
}

// After changing the executor: sees to it that somebody acts on that.
void ProgressEngine::Leave() {
  WakeSleeper();
  if (followers_ > 0) changed_.notify_all();
  if (Unattended()) RouseProgressThread();
}

void ProgressEngine::WakeSleeper() {
  if (sleeping_ && !std::exchange(sleeper_woken_, true)) doorbell_.Ring();
}

void ProgressEngine::Post(NodeEvent event) {
  {
    const MutexLock lock(mail_mutex_);
    if (disconnected_) return;
    mail_.push_back(std::move(event));
    has_mail_.store(true, std::memory_order_relaxed);
    doorbell_.Ring();
  }
  RouseProgressThread();
}

void ProgressEngine::RouseProgressThread() {
  {
    const MutexLock lock(mail_mutex_);
    roused_ = true;
  }
  rousing_.notify_one();
}

void ProgressEngine::OnBell() {
  const MutexLock lock(mail_mutex_);
  if (disconnected_ || std::exchange(rung_, true)) return;
  has_mail_.store(true, std::memory_order_relaxed);
  doorbell_.Ring();
}

void ProgressEngine::TakeMail() {
  if (!has_mail_.load(std::memory_order_relaxed)) return;
  std::vector<NodeEvent> mail;
  bool rung = false;
  {
    const MutexLock lock(mail_mutex_);
    mail.swap(mail_);
    std::swap(rung, rung_);
    has_mail_.store(false, std::memory_order_relaxed);
  }
  if (rung) executor_->OnBell();
  for (NodeEvent& event : mail) {
    if (std::holds_alternative<DrainRequest>(event))
      drain_until_ = SystemClock().Now() + kDrainTime;
    executor_->Handle(std::move(event));
  }
}

bool ProgressEngine::Step(bool may_glance) {
  TakeMail();
  const std::uint64_t finished = executor_->finished_count();
  if (draining()) {
    executor_->peers().MakeRoom();
    may_glance = false;
    if (SystemClock().Now() >= drain_until_) drain_until_ = kNever;
  }
  bool moved = executor_->Poll(may_glance && ++steps_ % kStepsPerFullPoll != 0);
  if (moved) WakeSleeper();
  if (followers_ > 0 && executor_->finished_count() != finished) changed_.notify_all();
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

template <typename Done>
TimePoint ProgressEngine::Drive(Waiter waiter, Done done) {
  if (!waiter.background) ++waiters_;
  bool moved = false;
  for (unsigned steps = 1; !done(); ++steps) {
    const bool moved_now = Step();
    if (done()) break;
    moved |= moved_now;
    if (moved_now && callers_.load(std::memory_order_relaxed) > 0) GiveWay(waiter.background);
    const bool go_on = moved_now || options_.may_spin;
    if (go_on && steps % kStepsPerClockRead != 0) {
      if (!moved_now) RelaxCpu();
    } else if (!Pause(waiter, std::exchange(moved, false))) {
      break;
    } else if (waiter.sleep_until != TimePoint::min()) {
      // The lock has been free, so look once more before sleeping.
      moved = Step(false);
      if (!moved && !done()) Sleep(waiter);
      if (moved) waiter.idle_since = kNever;
      steps = kStepsPerClockRead - 1;
    }
  }
  if (!waiter.background) --waiters_;
  Leave();
  return waiter.idle_since;
}

// The slow part of a wait. Returns false if its time is up.
bool ProgressEngine::Pause(Waiter& waiter, bool moved) {
  const TimePoint now = SystemClock().Now();
  if (now >= waiter.until) return false;
  if (waiter.blocking_call != nullptr) AttendCall(waiter, now);
  if (const Operation* helped = executor_->Find(std::exchange(waiter.helped_ticket, 0)))
    executor_->NoteAwaited(*helped);
  executor_->RunTimers(now);

  if (moved || waiter.idle_since == kNever) waiter.idle_since = now;
  const Duration idle = now - waiter.idle_since;
  const Duration spin_time = waiter.background ? kBackgroundSpinTime : kSpinTime;
  const bool spins = options_.may_spin && idle < spin_time;
  const bool yields = !spins && !waiter.background && idle < kYieldTime;
  waiter.sleep_until =
      spins || yields ? TimePoint::min() : std::min(waiter.until, waiter.next_interrupt_check);
  if (yields && options_.may_hop) {
    balancer_.Balance(executor_->peers().cpus(), executor_->rank(), now);
  }
  if (yields || contenders_.load(std::memory_order_relaxed) > 0) {
    mutex_.unlock();
    sched_yield();
    Enter(waiter.background);
  }
  return true;
}

void ProgressEngine::AttendCall(Waiter& waiter, TimePoint now) {
  if (!std::exchange(waiter.clock_started, true)) {
    executor_->NoteAwaited(*waiter.blocking_call);
    executor_->StartClock(*waiter.blocking_call, now);
    WakeSleeper();
    if (options_.interrupted) waiter.next_interrupt_check = now + kInterruptPeriod;
  }
  if (now < waiter.next_interrupt_check) return;
  mutex_.unlock();
  const bool interrupted = options_.interrupted();
  mutex_.lock();
  waiter.next_interrupt_check = interrupted ? kNever : now + kInterruptPeriod;
  if (interrupted) executor_->Cancel(*waiter.blocking_call, "was interrupted in");
}

void ProgressEngine::Sleep(const Waiter& waiter) {
  TimePoint until = std::min(waiter.sleep_until, drain_until_);
  if (sleeping_) {
    ++followers_;
    changed_.Wait(mutex_, until);
    --followers_;
    return;
  }
  armed_ = executor_->peers().open();
  watches_.assign(2 * armed_.size() + 1, {-1, 0, 0});
  watches_.back() = {doorbell_.fd(), POLLIN, 0};
  // Only the one thread that sleeps uses them.
  const std::span<const int> armed = armed_;
  const std::span<pollfd> polled = watches_;
  const auto link = [&, &peers = executor_->peers()](std::size_t i) {
    return peers.link(armed[i]);
  };
  const auto watches = [&](std::size_t i) { return Link::Watches(&polled[2 * i], 2); };
  bool quiet = true;
  for (std::size_t i = 0; i < armed_.size(); ++i) quiet &= link(i)->Arm(watches(i));
  if (quiet) {
    until = std::min(until, executor_->next_timer());
    sleeping_ = true;
    sleeper_woken_ = false;
    mutex_.unlock();
    const TimePoint now = SystemClock().Now();
    const timespec timeout = ToTimespec(std::max(until, now) - now);
    ppoll(polled.data(), polled.size(), until == kNever ? nullptr : &timeout, nullptr);
    if (polled.back().revents != 0) doorbell_.Clear();
    Enter(waiter.background);
    sleeping_ = false;
    if (stopping_) changed_.notify_all();
  }
  for (std::size_t i = 0; i < armed_.size(); ++i) link(i)->Disarm(watches(i));
}

void ProgressEngine::RunInBackground() {
  NeverPreempt();
  while (true) {
    {
      const MutexLock mail_lock(mail_mutex_);
      while (!std::exchange(roused_, false)) rousing_.Wait(mail_mutex_);
    }
    const MutexLock lock(mutex_);
    if (stopping_) return;
    TakeMail();
    if (Unattended())
      Drive({.background = true}, [&] {
        mutex_.AssertHeld();
        return !Unattended();
      });
  }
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

// It keeps the lock and reads no clock, so it must give up soon.
bool ProgressEngine::RunFastPath(GroupState& group, Call& call) {
  constexpr int kMostSpins = 512;
  constexpr int kMostYields = 8;
  constexpr unsigned kYieldsPerBalance = 64;
  constexpr int kMostSpinsInCrowd = 64;
  int spins = 0;
  int yields = 0;
  return executor_->TryFastPath(group, call, [&](const FastPath& fast_path) {
    mutex_.AssertHeld();
    // Yielding to a rank that waits for the same others would only cost two switches.
    if (options_.may_spin ||
        (spins < kMostSpinsInCrowd && fast_path.AwaitsOnlyOtherCpus(executor_->peers()))) {
      RelaxCpu();
      return ++spins < kMostSpins;
    }
    // Now and then the long way is taken, on which the ranks are balanced.
    if (++fast_path_yields_ % kYieldsPerBalance == 0) return false;
    sched_yield();
    return ++yields < kMostYields && contenders_.load(std::memory_order_relaxed) == 0;
  });
}

bool ProgressEngine::SendAtOnce(GroupState& group, const Call& call) {
  if (!executor_->TrySend(group, call)) return false;
  Step();
  Leave();
  return true;
}

Status ProgressEngine::Run(GroupState& group, Call call, int* source) {
  const Entry entry(*this);
  if ((!draining() && RunFastPath(group, call)) || SendAtOnce(group, call)) return {};
  const Result<Operation*> submitted = executor_->Submit(group, call, nullptr);
  if (!submitted.ok()) return Refused(group, submitted.status());
  Operation* operation = *submitted;
  std::optional<CancellationScope::Token> watch;
  if (call.options->cancellation) watch = WatchScope(*operation);
  Drive({.blocking_call = operation},
        [&] { return operation->phase() == Operation::Phase::kDone; });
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
    if (SendAtOnce(group, call)) return Future<>::Ready({});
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
  Step();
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
  Step();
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

Future<Survivors> ProgressEngine::BeginShrinking(GroupState& group, Addresses next) {
  const Entry entry(*this);
  Future<Survivors> survivors = executor_->BeginShrinking(group, std::move(next));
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
  helped_idle_since_ =
      Drive({.until = until, .helped_ticket = ticket, .idle_since = idle_since}, [&] {
        mutex_.AssertHeld();
        return executor_->Find(ticket) == nullptr;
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
    idle_since = Drive({.until = std::min(until, now + slice), .idle_since = idle_since}, done);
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
  Drive({}, [&] {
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
  const Entry entry(*this);
  stopping_ = true;
  const std::vector<int> open = executor_->peers().open();
  std::thread thread = std::move(progress_thread_);
  Leave();
  mutex_.unlock();
  RouseProgressThread();
  // The owner of a tensor that closes the group may be running on that thread, or holding it up.
  if (thread.joinable()) Completing() ? thread.detach() : thread.join();
  AwaitDelivery(open, patience);

  Enter();
  WakeSleeper();
  while (sleeping_) changed_.Wait(mutex_);
  executor_->Disconnect();
  const MutexLock mail_lock(mail_mutex_);
  disconnected_ = true;
  doorbell_ = Doorbell(Fd());
}

}  // namespace plait
