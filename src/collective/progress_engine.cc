#include "collective/progress_engine.h"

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

// How long a callback has before it counts as blocked. Later ones then overlap it, which one that
// only waits its turn for Python's lock should be spared.
constexpr Duration kCallbackTime = milliseconds(100);
constexpr Duration kHurriedCallbackTime = microseconds(200);

struct Callback {
  const ProgressEngine* driver;
  bool hurried = false;
};

thread_local Callback* innermost_callback = nullptr;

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
  executor_->SetBell([weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->OnBell();
  });
  Result<std::thread> thread =
      StartThread("plait-progress", [self = shared_from_this()] { self->RunInBackground(); });
  if (!thread.ok()) return thread.status();
  progress_thread_ = *std::move(thread);
  return {};
}

ProgressEngine::Lock ProgressEngine::Enter() {
  Lock lock(mutex_, std::try_to_lock);
  if (!lock.owns_lock()) {
    contenders_.fetch_add(1, std::memory_order_relaxed);
    lock.lock();
    contenders_.fetch_sub(1, std::memory_order_relaxed);
  }
  TakeMail();
  return lock;
}

// After changing the executor: sees to it that somebody acts on that.
void ProgressEngine::Leave() {
  WakeSleeper();
  if (followers_ > 0) changed_.notify_all();
  if (Unattended()) RouseProgressThread();
  AlertRelief();
}

void ProgressEngine::WakeSleeper() {
  if (sleeping_ && !std::exchange(sleeper_woken_, true)) doorbell_.Ring();
}

void ProgressEngine::Post(NodeEvent event) {
  {
    const std::lock_guard lock(mail_mutex_);
    mail_.push_back(std::move(event));
    has_mail_.store(true, std::memory_order_relaxed);
  }
  doorbell_.Ring();
  RouseProgressThread();
}

void ProgressEngine::RouseProgressThread() {
  {
    const std::lock_guard lock(mail_mutex_);
    roused_ = true;
  }
  rousing_.notify_one();
}

void ProgressEngine::OnBell() {
  const std::lock_guard lock(mail_mutex_);
  if (disconnected_ || std::exchange(rung_, true)) return;
  has_mail_.store(true, std::memory_order_relaxed);
  doorbell_.Ring();
}

void ProgressEngine::TakeMail() {
  if (!has_mail_.load(std::memory_order_relaxed)) return;
  std::vector<NodeEvent> mail;
  bool rung = false;
  {
    const std::lock_guard lock(mail_mutex_);
    mail.swap(mail_);
    std::swap(rung, rung_);
    has_mail_.store(false, std::memory_order_relaxed);
  }
  if (rung) executor_->OnBell();
  for (NodeEvent& event : mail) executor_->Handle(std::move(event));
}

bool ProgressEngine::Step(Lock& lock) {
  TakeMail();
  const std::uint64_t finished = executor_->finished_count();
  bool moved = executor_->Poll();
  if (moved) WakeSleeper();
  if (followers_ > 0 && executor_->finished_count() != finished) changed_.notify_all();
  // One at a time, since a callback may wait for the next.
  while (Operation* operation = executor_->TakeFinished()) {
    Complete(lock, operation);
    moved = true;
  }
  return moved;
}

void ProgressEngine::Complete(Lock& lock, Operation* operation) {
  std::unique_ptr<Operation::Detached> detached = operation->TakeDetached();
  Status outcome = TakeOutcome(*operation);
  const int source = operation->transfer().peer();
  executor_->Recycle(operation);
  Callback callback = {this};
  Callback* const outer = std::exchange(innermost_callback, &callback);
  ++in_callbacks_;
  AlertRelief();
  lock.unlock();
  if (detached->watch) detached->options.cancellation->TryDeregister(*detached->watch);
  std::optional<Promise<>> promise = std::move(detached->promise);
  std::optional<Promise<int>> source_promise = std::move(detached->source_promise);
  detached.reset();
  if (source_promise) source_promise->Set(outcome.ok() ? Result(source) : Result<int>(outcome));
  if (promise) promise->Set(std::move(outcome));
  lock.lock();
  innermost_callback = outer;
  if (callback.hurried) --hurried_;
  --in_callbacks_;
  ++promises_kept_;
}

template <typename Done>
TimePoint ProgressEngine::Drive(Lock& lock, Waiter waiter, Done done) {
  if (!waiter.background) ++waiters_;
  bool moved = false;
  for (unsigned steps = 1; !done(); ++steps) {
    const bool moved_now = Step(lock);
    if (done()) break;
    moved |= moved_now;
    const bool go_on = moved_now || options_.may_spin;
    if (go_on && steps % kStepsPerClockRead != 0) {
      if (!moved_now) RelaxCpu();
    } else if (!Pause(lock, waiter, std::exchange(moved, false))) {
      break;
    } else if (waiter.sleep_until != TimePoint::min()) {
      // The lock has been free, so look once more before sleeping.
      moved = Step(lock);
      if (!moved && !done()) Sleep(lock, waiter.sleep_until);
      if (moved) waiter.idle_since = kNever;
      steps = kStepsPerClockRead - 1;
    }
  }
  if (!waiter.background) --waiters_;
  Leave();
  return waiter.idle_since;
}

// The slow part of a wait. Returns false if its time is up.
bool ProgressEngine::Pause(Lock& lock, Waiter& waiter, bool moved) {
  const TimePoint now = SystemClock().Now();
  if (now >= waiter.until) return false;
  if (waiter.blocking_call != nullptr) AttendCall(lock, waiter, now);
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
    lock.unlock();
    sched_yield();
    lock.lock();
  }
  return true;
}

void ProgressEngine::AttendCall(Lock& lock, Waiter& waiter, TimePoint now) {
  if (!std::exchange(waiter.clock_started, true)) {
    executor_->StartClock(*waiter.blocking_call, now);
    WakeSleeper();
    if (options_.interrupted) waiter.next_interrupt_check = now + kInterruptPeriod;
  }
  if (now < waiter.next_interrupt_check) return;
  lock.unlock();
  const bool interrupted = options_.interrupted();
  lock.lock();
  waiter.next_interrupt_check = interrupted ? kNever : now + kInterruptPeriod;
  if (interrupted) executor_->Cancel(*waiter.blocking_call, "was interrupted in");
}

void ProgressEngine::Sleep(Lock& lock, TimePoint until) {
  if (sleeping_) {
    ++followers_;
    if (until == kNever) {
      changed_.wait(lock);
    } else {
      changed_.wait_until(lock, until);
    }
    --followers_;
    return;
  }
  armed_ = executor_->peers().open();
  watches_.assign(2 * armed_.size() + 1, {-1, 0, 0});
  watches_.back() = {doorbell_.fd(), POLLIN, 0};
  const auto link = [&](std::size_t i) { return executor_->peers().link(armed_[i]); };
  const auto watches = [&](std::size_t i) { return Link::Watches(&watches_[2 * i], 2); };
  bool quiet = true;
  for (std::size_t i = 0; i < armed_.size(); ++i) quiet &= link(i)->Arm(watches(i));
  if (quiet) {
    until = std::min(until, executor_->next_timer());
    sleeping_ = true;
    sleeper_woken_ = false;
    lock.unlock();
    const TimePoint now = SystemClock().Now();
    const timespec timeout = ToTimespec(std::max(until, now) - now);
    ppoll(watches_.data(), watches_.size(), until == kNever ? nullptr : &timeout, nullptr);
    if (watches_.back().revents != 0) doorbell_.Clear();
    lock = Enter();
    sleeping_ = false;
    if (stopping_) changed_.notify_all();
  }
  for (std::size_t i = 0; i < armed_.size(); ++i) link(i)->Disarm(watches(i));
}

void ProgressEngine::RunInBackground() {
  NeverPreempt();
  while (true) {
    {
      Lock mail_lock(mail_mutex_);
      rousing_.wait(mail_lock, [&] { return std::exchange(roused_, false); });
    }
    Lock lock(mutex_);
    if (stopping_) return;
    TakeMail();
    if (Unattended()) Drive(lock, {.background = true}, [&] { return !Unattended(); });
  }
}

void ProgressEngine::AlertRelief() {
  if (!Exposed() || stopping_) return;
  if (relief_at_hand_ > 0) {
    if (relief_watching_ == 0) alerted_.notify_one();
  } else if (relief_threads_.size() < in_callbacks_) {
    Result<std::thread> thread =
        StartThread("plait-relief", [self = shared_from_this()] { self->Relieve(); });
    if (!thread.ok()) return;  // The next alert tries again.
    relief_threads_.push_back(*std::move(thread));
    ++relief_at_hand_;
  }
}

void ProgressEngine::Relieve() {
  NeverPreempt();
  Lock lock(mutex_);
  while (!stopping_) {
    if (!Exposed()) {
      alerted_.wait(lock);
      continue;
    }
    const std::uint64_t kept = promises_kept_;
    const bool hurried = hurried_ > 0;
    ++relief_watching_;
    const bool woken = alerted_.wait_for(lock, hurried ? kHurriedCallbackTime : kCallbackTime,
                                         [&] { return stopping_ || (hurried_ > 0) != hurried; });
    --relief_watching_;
    if (woken || promises_kept_ != kept) continue;
    --relief_at_hand_;
    Drive(lock, {.background = true}, [&] { return !Exposed(); });
    ++relief_at_hand_;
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

Status ProgressEngine::Run(GroupState& group, Call call, int* source) {
  Lock lock = Enter();
  if (RunFastPath(group, call)) return {};
  const Result<Operation*> submitted = executor_->Submit(group, call, nullptr);
  if (!submitted.ok()) return Refused(lock, group, submitted.status());
  Operation* operation = *submitted;
  std::optional<CancellationScope::Token> watch;
  if (call.options->cancellation) watch = WatchScope(*operation);
  Drive(lock, {.blocking_call = operation},
        [&] { return operation->phase() == Operation::Phase::kDone; });
  if (watch) call.options->cancellation->TryDeregister(*watch);
  if (source != nullptr) *source = operation->transfer().peer();
  Status outcome = TakeOutcome(*operation);
  executor_->Recycle(operation);
  return outcome;
}

template <typename T>
Future<T> ProgressEngine::Launch(GroupState& group, const Call& call) {
  auto made = std::make_unique<Operation::Detached>();
  Operation::Detached& detached = *made;
  Lock lock = Enter();
  const Result<Operation*> submitted = executor_->Submit(group, call, std::move(made));
  if (!submitted.ok()) return Future<T>::Ready(Refused(lock, group, submitted.status()));
  auto& promise =
      std::get<std::optional<Promise<T>>&>(std::tie(detached.promise, detached.source_promise));
  Future<T> future = promise.emplace(weak_from_this(), executor_->Ticket(**submitted)).future();
  if (call.options->cancellation) detached.watch = WatchScope(**submitted);
  // The signature leaves at once, and a small call whose peers are there ends without a thread hop.
  Step(lock);
  if (Callback* in = innermost_callback; in != nullptr && in->driver == this && !in->hurried) {
    in->hurried = true;
    ++hurried_;
    alerted_.notify_all();
  }
  Leave();
  return future;
}

Future<> ProgressEngine::Start(GroupState& group, const Call& call) {
  return Launch<void>(group, call);
}

Future<int> ProgressEngine::StartReceive(GroupState& group, const Call& call) {
  return Launch<int>(group, call);
}

Status ProgressEngine::Refuse(GroupState& group, std::string_view kind, const Status& cause,
                              std::string_view key) {
  Lock lock = Enter();
  return Refused(lock, group, executor_->Refuse(group, kind, cause, key));
}

Status ProgressEngine::Refused(Lock& lock, const GroupState& group, Status error) {
  Step(lock);
  Leave();
  NoteBlame(error, group);
  return error;
}

void ProgressEngine::Abort(GroupState& group, std::string_view reason) {
  const Lock lock = Enter();
  executor_->Abort(group, reason);
  Leave();
}

void ProgressEngine::BeginShrinking(GroupState& group) {
  const Lock lock = Enter();
  executor_->BeginShrinking(group);
  Leave();
}

Status ProgressEngine::FailureOf(const GroupState& group) {
  const Lock lock = Enter();
  Leave();
  return executor_->FailureOf(group);
}

void ProgressEngine::Report(bool own, Duration patience, Activity& activity) {
  const TimePoint until = SystemClock().Now() + patience;
  Lock lock(mutex_, std::defer_lock);
  contenders_.fetch_add(1, std::memory_order_relaxed);
  for (unsigned tries = 1; !lock.try_lock() && SystemClock().Now() < until; ++tries) {
    if (tries % 256 == 0) sched_yield();
  }
  contenders_.fetch_sub(1, std::memory_order_relaxed);
  if (lock.owns_lock()) executor_->Report(own, activity);
}

void ProgressEngine::Help(std::uint64_t ticket, TimePoint until) {
  if (fork_depth_ != fork_depth.load(std::memory_order_relaxed)) return;
  Lock lock = Enter();
  const TimePoint idle_since = ticket == helped_ticket_ ? helped_idle_since_ : kNever;
  helped_idle_since_ = Drive(lock, {.until = until, .idle_since = idle_since},
                             [&] { return executor_->Find(ticket) == nullptr; });
  helped_ticket_ = ticket;
}

void ProgressEngine::Cancel(std::uint64_t ticket) {
  if (fork_depth_ != fork_depth.load(std::memory_order_relaxed)) return;
  const Lock lock = Enter();
  if (Operation* operation = executor_->Find(ticket)) executor_->Cancel(*operation, "cancelled");
  Leave();
}

void ProgressEngine::ExpireAfter(std::uint64_t ticket, Duration timeout) {
  if (fork_depth_ != fork_depth.load(std::memory_order_relaxed)) return;
  const Lock lock = Enter();
  if (Operation* operation = executor_->Find(ticket)) {
    executor_->SetDeadline(*operation, SystemClock().Now(), timeout);
  }
  Leave();
}

bool ProgressEngine::InCallback() { return innermost_callback != nullptr; }

void ProgressEngine::AwaitSends(Duration timeout, const std::function<bool()>& give_up) {
  Lock lock = Enter();
  const TimePoint until = Later(SystemClock().Now(), timeout);
  const auto sent = [&] { return !executor_->DeclineOffers(); };
  for (TimePoint now = {}; !sent() && (now = SystemClock().Now()) < until;) {
    Drive(lock, {.until = std::min(until, now + kInterruptPeriod)}, sent);
    if (sent()) return;
    lock.unlock();
    if (give_up()) return;
    lock = Enter();
  }
}

bool ProgressEngine::has_buffered_sends() {
  const std::lock_guard lock(mutex_);
  return executor_->has_buffered_sends();
}

std::string ProgressEngine::Shutdown(std::string_view reason) {
  Lock lock = Enter();
  std::string farewell = executor_->Shutdown(reason);
  Drive(lock, {}, [&] { return executor_->in_flight() + executor_->detached_in_flight() == 0; });
  stopping_ = true;
  RouseProgressThread();
  alerted_.notify_all();
  std::vector<std::thread> threads = std::move(relief_threads_);
  threads.push_back(std::move(progress_thread_));
  lock.unlock();
  for (std::thread& thread : threads) {
    // A callback that closes the group may be on any of them, or be what one of them waits for.
    if (thread.joinable() && innermost_callback != nullptr) thread.detach();
    if (thread.joinable()) thread.join();
  }
  return farewell;
}

void ProgressEngine::Disconnect(Duration linger, const std::function<bool()>& give_up) {
  Lock lock = Enter();
  WakeSleeper();
  changed_.wait(lock, [&] { return !sleeping_; });
  // Closing a socket that has unread data resets it, and drops what the system has yet to send.
  const PeerTable& peers = executor_->peers();
  const TimePoint until = Later(SystemClock().Now(), linger);
  TimePoint next_check = SystemClock().Now() + kInterruptPeriod;
  const auto draining = [&](int peer) {
    return std::ranges::count(peers.troubles(), peer, &PeerTable::Trouble::rank) == 0 &&
           peers.link(peer)->Draining();
  };
  while (std::ranges::any_of(peers.open(), draining) && SystemClock().Now() < until) {
    if (!executor_->Poll()) std::this_thread::sleep_for(microseconds(200));
    if (SystemClock().Now() < next_check) continue;
    next_check += kInterruptPeriod;
    lock.unlock();
    const bool given_up = give_up();
    lock.lock();
    if (given_up) break;
  }
  executor_->Disconnect();
  const std::lock_guard mail_lock(mail_mutex_);
  disconnected_ = true;
  doorbell_ = Doorbell(Fd());
}

}  // namespace plait
