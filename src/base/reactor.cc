#include "base/reactor.h"

#include <sched.h>

namespace plait {
namespace {

// The longest that posted tasks keep a thread, and so the others out.
constexpr Duration kSlice = std::chrono::microseconds(500);

thread_local Reactor* entered = nullptr;
thread_local int deferred_depth = 0;

}  // namespace

Reactor::Turn::Turn(Reactor& reactor) : reactor_(reactor), outer_(entered) {
  if (!reactor.mutex_.try_lock()) {
    reactor.contenders_.fetch_add(1, std::memory_order_relaxed);
    reactor.mutex_.lock();
    reactor.contenders_.fetch_sub(1, std::memory_order_relaxed);
  }
  entered = &reactor;
}

Reactor::Turn::~Turn() {
  Reactor& reactor = reactor_;
  reactor.RunPosted();
  reactor.restless_ |= !reactor.posted_.empty();
  if (reactor.asleep_until_ != TimePoint::min() &&
      (reactor.restless_ || reactor.loop_->next_due() < reactor.asleep_until_)) {
    reactor.asleep_until_ = TimePoint::min();
    reactor.doorbell_.Ring();
  }
  std::vector<std::function<void()>> deferred = std::exchange(reactor.deferred_, {});
  entered = outer_;
  reactor.mutex_.unlock();
  if (deferred.empty()) return;
  ++deferred_depth;
  for (const auto& task : deferred) task();
  deferred.clear();
  --deferred_depth;
}

Result<std::unique_ptr<Reactor>> Reactor::Create() {
  Result<std::unique_ptr<EventLoop>> loop = EventLoop::Create();
  if (!loop.ok()) return loop.status();
  Result<Doorbell> doorbell = Doorbell::Create();
  if (!doorbell.ok()) return doorbell.status();
  return std::make_unique<Reactor>(*std::move(loop), *std::move(doorbell));
}

bool Reactor::InDeferredTask() { return deferred_depth > 0; }

void Reactor::Post(std::function<void()> task) {
  if (entered != this) return loop_->Post(std::move(task));
  mutex_.AssertHeld();
  posted_.Push(std::move(task));
}

void Reactor::RunPosted() {
  if (posted_.empty()) return;
  const TimePoint end = Now() + kSlice;
  do {
    posted_.Pop()();
  } while (!posted_.empty() && Now() < end);
}

Status Reactor::Start(const char* thread_name, Poller& poller) {
  Result<std::thread> thread = StartThread(thread_name, [this, &poller] { Serve(poller); });
  if (!thread.ok()) return thread.status();
  thread_ = *std::move(thread);
  return {};
}

void Reactor::Stop() {
  if (!thread_.joinable()) return;
  {
    const Turn turn(*this);
    stopping_ = restless_ = true;
  }
  thread_.join();
}

void Reactor::Serve(Poller& poller) {
  constexpr std::size_t kOwnWatches = 2;
  constexpr unsigned kPollsPerLook = 16;  // At the sockets and timers, which takes a system call.
  std::vector<pollfd> watches;
  TimePoint last_news;
  for (unsigned polls = 0;; ++polls) {
    TimePoint until = TimePoint::min();
    bool news = false;
    {
      const Turn turn(*this);
      asleep_until_ = TimePoint::min();
      if (!watches.empty()) {
        poller.Disarm(std::span(watches).subspan(kOwnWatches));
        if (watches[0].revents != 0) doorbell_.Clear();
        watches.clear();
        polls = 0;
      }
      if (stopping_) return;
      if (polls % kPollsPerLook == 0) loop_->RunOnce({});
      news = poller.Poll() || restless_;
      restless_ = false;
      const TimePoint now = Now();
      if (news) last_news = now;
      if (now - last_news > kLinger && posted_.empty()) {
        watches = {{doorbell_.fd(), POLLIN, 0}, {loop_->fd(), POLLIN, 0}};
        if (poller.Arm(watches)) until = asleep_until_ = loop_->next_due();
      }
    }
    if (until != TimePoint::min()) {
      const timespec timeout = ToTimespec(until - Now());
      ppoll(watches.data(), watches.size(), until == kNever ? nullptr : &timeout, nullptr);
      continue;
    }
    if (!news) sched_yield();
    // A mutex is not fair, and this thread would take it again before a sleeper had woken.
    for (int i = 0; i < 1000 && contenders_.load(std::memory_order_relaxed) > 0; ++i) sched_yield();
  }
}

}  // namespace plait
