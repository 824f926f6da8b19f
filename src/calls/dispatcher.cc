#include "calls/dispatcher.h"

#include <algorithm>

#include "base/event_loop.h"
#include "base/try.h"

namespace plait::calls {
namespace {

using std::chrono::microseconds;

constexpr Duration kSpin = microseconds(30);
constexpr Duration kAwake = microseconds(2000);
constexpr Duration kShortestTick = microseconds(100);
constexpr Duration kLongestTick = microseconds(1000);
// A thread that is away from the links for less will soon be back, and displace any other.
constexpr Duration kLongAbsence = microseconds(400);
// One thread runs work that is shorter than this, since several would only contend for Python's
// lock.
constexpr Duration kShortWork = microseconds(50);

// The work that this thread is running.
struct Occupation {
  const Dispatcher* dispatcher = nullptr;
  Lane lane = Lane::kOwn;
};
thread_local Occupation occupation;

}  // namespace

Dispatcher::Visit::Visit(Dispatcher& dispatcher) : dispatcher_(dispatcher) { dispatcher.Enter(); }

Dispatcher::Visit::~Visit() {
  if (dispatcher_.has_new_work_) dispatcher_.Dispatch();
  dispatcher_.mutex_.unlock();
}

void Dispatcher::Sleeper::Sleep(TimePoint until) {
  const MutexLock lock(mutex_);
  while (!woken_ && condition_.Wait(mutex_, until)) continue;
  woken_ = false;
}

void Dispatcher::Sleeper::Wake() {
  {
    const MutexLock lock(mutex_);
    woken_ = true;
  }
  condition_.notify_one();
}

Status Dispatcher::Start() {
  PLAIT_TRY(standby_thread_, plait::StartThread("plait-standby", [this] { StandBy(); }));
  return {};
}

void Dispatcher::Stop() {
  Enter();
  stopped_ = true;
  WakeSleeper();
  WakeThreads(idle_.size() + waking_);
  for (const auto& [topic, sleeper] : waiting_) sleeper->Wake();
  standby_.Wake();
  while (poller_ != Poller::kNobody) {
    mutex_.unlock();
    std::this_thread::sleep_for(kShortestTick);
    Enter();
  }
  Shut();
  std::thread standby = std::move(standby_thread_);
  mutex_.unlock();
  if (standby.joinable()) standby.join();
}

void Dispatcher::Rest(Sleeper& sleeper, TimePoint until) {
  mutex_.unlock();
  sleeper.Sleep(until);
  Enter();
}

bool Dispatcher::Step(bool /*glance*/) {
  dozing_ = false;
  bool moved = RunMail();
  moved |= PollLinks();
  if (has_new_work_ && poller_ != Poller::kNobody) Dispatch();
  return moved;
}

TimePoint Dispatcher::PrepareToSleep(std::vector<Link*>& links) {
  dozing_ = true;
  ListLinks(links);
  return std::min(due_, queue_.next_check());
}

void Dispatcher::RunTimers(TimePoint now) {
  if (now >= due_) due_ = OnTime(now);
  has_new_work_ |= now >= queue_.next_check() && queue_.GrowIfStuck(now);
}

void Dispatcher::WakeAt(TimePoint due) {
  if (due >= due_) return;
  due_ = due;
  WakeSleeper(due);
}

template <typename Done>
void Dispatcher::PollAs(Poller poller, TimePoint until, Done done) {
  poller_ = poller;
  RunTimers(SystemClock().Now());
  const Pace pace = poller == Poller::kStandby ? Pace() : Pace{kSpin, kAwake};
  Drive({.pace = pace, .until = until, .background = poller != Poller::kCaller}, [&] {
    mutex_.AssertHeld();
    return displaced_ || stopped_ || done();
  });
  poller_ = Poller::kNobody;
  displaced_ = dozing_ = false;
  polled_at_ = SystemClock().Now();
  if (!successors_.empty()) successors_.front()->Wake();
  if (std::exchange(standby_parked_, false)) standby_.Wake();
}

void Dispatcher::DisplaceBelow(Poller poller) {
  if (poller_ == Poller::kNobody || poller_ >= poller) return;
  displaced_ = true;
  WakeSleeper();
}

void Dispatcher::Glance() {
  if (poller_ != Poller::kNobody || stopped_) return;
  const TimePoint now = SystemClock().Now();
  if (now - polled_at_ < kShortWork) return;
  polled_at_ = now;
  Step(true);
  RunTimers(now);
}

// A thread that spins holds the mutex, and would make each of a burst of sends wait for it.
void Dispatcher::AfterSending(bool backlog) {
  if (backlog) return WakeSleeper();
  if (!dozing_) DisplaceBelow(Poller::kCaller);
}

void Dispatcher::Enqueue(Lane lane, Work work) {
  queue_.Push(lane, std::move(work));
  has_new_work_ = true;
  WakeSleeper(queue_.next_check());
}

bool Dispatcher::WakeThreads(std::size_t count) {
  for (; waking_ < count && !idle_.empty(); ++waking_) {
    idle_.back()->Wake();
    idle_.pop_back();
  }
  return waking_ > 0;
}

void Dispatcher::Dispatch() {
  has_new_work_ = false;
  if (queue_.Runnable() == 0) return;
  poller_ == Poller::kPool ? WakeSleeper() : void(WakeThreads(1));
}

std::optional<Work> Dispatcher::Next(bool wait) {
  const Visit visit(*this);
  if (const Occupation ended = std::exchange(occupation, {}); ended.dispatcher == this) {
    queue_.End(ended.lane);
    if (ended.lane == Lane::kOwn && queue_.Idle(Lane::kOwn)) Notify(kAnyChange);
  }
  if (queue_.Runnable() > 0) Glance();
  for (bool may_poll = true; !stopped_;) {
    has_new_work_ = false;
    if (std::optional<Work> work = queue_.Take(occupation.lane)) {
      occupation.dispatcher = this;
      ++taken_;
      work->needs_thread = queue_.running() == threads_;
      threads_ += work->needs_thread ? 1 : 0;
      OnTaken(*work);
      // The standby must see to the rest, if this work turns out to be long.
      if (queue_.Runnable() > 0 && std::exchange(standby_parked_, false)) standby_.Wake();
      return work;
    }
    if (!wait) break;
    if (std::exchange(may_poll, false) && poller_ == Poller::kNobody && successors_.empty()) {
      PollAs(Poller::kPool, kNever, [&] {
        mutex_.AssertHeld();
        return queue_.Runnable() > 0;
      });
      continue;
    }
    DisplaceBelow(Poller::kPool);
    Sleeper sleeper;
    idle_.push_back(&sleeper);
    Rest(sleeper, kNever);
    --waking_;
    may_poll = true;
  }
  return std::nullopt;
}

bool Dispatcher::Await(Topic topic, const std::function<bool()>& done, TimePoint until,
                       bool eager) {
  if (done()) return true;
  TimePoint now = SystemClock().Now();
  if (now >= until) {
    Glance();
    return done();
  }
  const bool in_pool = occupation.dispatcher == this;
  if (in_pool) {
    queue_.Pause(occupation.lane, 1);
    has_new_work_ = true;
  }
  const TimePoint eager_until = eager ? std::min(until, now + kAwake) : now;
  for (; now < until && !stopped_; now = SystemClock().Now()) {
    eager = now < eager_until;
    if (eager && poller_ == Poller::kNobody) {
      PollAs(Poller::kCaller, eager_until, std::cref(done));
    } else {
      Sleeper sleeper;
      if (eager) {
        DisplaceBelow(Poller::kCaller);
        successors_.push_back(&sleeper);
      } else if (poller_ == Poller::kNobody) {
        WakeThreads(1);
      }
      if (has_new_work_) Dispatch();
      waiting_.emplace(topic, &sleeper);
      Rest(sleeper, eager ? eager_until : until);
      const auto [first, last] = waiting_.equal_range(topic);
      waiting_.erase(std::find_if(first, last, [&](auto& it) { return it.second == &sleeper; }));
      std::erase(successors_, &sleeper);
      if (poller_ == Poller::kNobody && !successors_.empty() && done()) successors_.front()->Wake();
    }
    if (done()) break;
  }
  if (in_pool) queue_.Pause(occupation.lane, -1);
  return done();
}

void Dispatcher::Notify(Topic topic) {
  if (poller_ == Poller::kCaller) WakeSleeper();
  if (waiting_.empty()) return;
  const auto [first, last] = waiting_.equal_range(topic);
  std::for_each(first, last, [](auto& it) { it.second->Wake(); });
}

void Dispatcher::StandBy() {
  Duration tick = kShortestTick;
  TimePoint looked_at = SystemClock().Now();
  std::uint64_t taken = 0;
  for (bool parked = false;;) {
    standby_.Sleep(parked ? kNever : SystemClock().Now() + tick);
    // What it would see at once is the work that has just woken the poller.
    if (std::exchange(parked, false)) continue;
    tick = std::min(2 * tick, kLongestTick);
    if (!mutex_.try_lock()) continue;  // Somebody is at it.
    if (stopped_) break;
    const TimePoint now = SystemClock().Now();
    const bool slow =
        (taken_ - std::exchange(taken, taken_)) * kShortWork < now - std::exchange(looked_at, now);
    const std::size_t backlog = slow ? queue_.Runnable() : 0;
    const bool unattended = poller_ == Poller::kNobody && now - polled_at_ >= kLongAbsence;
    if (backlog > 0 || unattended) tick = kShortestTick;
    if (!WakeThreads(backlog + (unattended ? 1 : 0)) && unattended) {
      PollAs(Poller::kStandby, kNever, [] { return false; });
    }
    parked = standby_parked_ = dozing_ && queue_.Runnable() == 0;
    if (parked) tick = kShortestTick;
    mutex_.unlock();
  }
  mutex_.unlock();
}

}  // namespace plait::calls
