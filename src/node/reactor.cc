#include "node/reactor.h"

#include "base/try.h"

namespace plait {
namespace {

// The longest that posted tasks keep a thread, and so the others out.
constexpr Duration kSlice = std::chrono::microseconds(500);

thread_local Reactor* entered = nullptr;
thread_local int deferred_depth = 0;

}  // namespace

Reactor::Turn::Turn(Reactor& reactor) : reactor_(reactor), outer_(entered) {
  reactor.Enter();
  entered = &reactor;
}

Reactor::Turn::~Turn() {
  Reactor& reactor = reactor_;
  reactor.RunPosted();
  reactor.WakeSleeper(reactor.restless_ ? TimePoint::min() : reactor.timers_.next_due());
  entered = outer_;
  reactor.UnlockAndRunDeferred();
}

Result<std::unique_ptr<Reactor>> Reactor::Create() {
  PLAIT_TRY(Doorbell doorbell, Doorbell::Create());
  return std::make_unique<Reactor>(std::move(doorbell));
}

bool Reactor::InDeferredTask() { return deferred_depth > 0; }

void Reactor::Post(std::function<void()> task) {
  if (entered != this) return Mail(std::move(task));
  mutex_.AssertHeld();
  posted_.Push(std::move(task));
}

void Reactor::Run(const std::function<void()>& task) {
  const Turn turn(*this);
  task();
}

void Reactor::RunPosted() {
  if (posted_.empty()) return;
  const TimePoint end = Now() + kSlice;
  do {
    posted_.Pop()();
  } while (!posted_.empty() && Now() < end);
  restless_ |= !posted_.empty();
}

void Reactor::UnlockAndRunDeferred() {
  std::vector<Task> deferred = std::exchange(deferred_, {});
  mutex_.unlock();
  if (deferred.empty()) return;
  ++deferred_depth;
  for (const Task& task : deferred) task();
  deferred.clear();
  --deferred_depth;
}

Status Reactor::Start(const char* thread_name, Poller& poller) {
  poller_ = &poller;
  return StartThread(thread_name, nullptr, false);
}

void Reactor::Stop() {
  Enter();
  StopThread(true);
  Shut();
  mutex_.unlock();
}

bool Reactor::Step(bool /*glance*/) {
  entered = this;
  bool moved = RunMail();
  timers_.RunDue(Now());
  moved |= poller_->Poll();
  RunPosted();
  entered = nullptr;
  if (!deferred_.empty()) {
    UnlockAndRunDeferred();
    Enter(true);
    moved = true;
  }
  return std::exchange(restless_, false) || moved;
}

TimePoint Reactor::PrepareToSleep(std::vector<Link*>& links) {
  poller_->ListLinks(links);
  return timers_.next_due();
}

}  // namespace plait
