#include "collective/member.h"

#include <fmt/core.h>

#include "base/try.h"

namespace plait {

Member::Member(std::shared_ptr<Runtime> runtime, std::shared_ptr<GroupState> group)
    : runtime_(std::move(runtime)),
      group_(std::move(group)),
      callbacks_(std::make_shared<CompletionExecutor::Queue>(runtime_->completions())) {
  runtime_->AddMember();
}

Future<> Member::Greet() const {
  const CallOptions defaults;
  return Start<void>({.kind = Collective::kBarrier, .options = &defaults});
}

Result<std::shared_ptr<Group::Impl>> Member::AddSubgroup(const std::string& name,
                                                         std::span<const int> ranks,
                                                         Duration timeout) {
  const MutexLock lock(mutex_);
  if (closing_) {
    return Status(Code::kFailedPrecondition, fmt::format("group \"{}\" is closed", group_->name));
  }
  return std::make_shared<Group::Impl>(runtime_,
                                       engine().AddSubgroup(*group_, name, ranks, timeout));
}

// In this order, or it could end a shrinking that another thread has begun because of it.
void Member::Abort(std::string_view reason) {
  if (const MutexLock lock(mutex_); shrinking_) {
    shrink_abort_ = {Code::kCancelled,
                     fmt::format("it was aborted{}{}", reason.empty() ? "" : ": ", reason)};
  }
  engine().Abort(*group_, reason);
}

Future<Survivors> Member::BeginShrinking(Intent intent) {
  const MutexLock lock(mutex_);
  if (closing_ || std::exchange(shrinking_, true)) {
    return Future<Survivors>::Ready(
        Status(Code::kFailedPrecondition,
               closing_ ? "the group is closed" : "another thread is shrinking it"));
  }
  return engine().BeginShrinking(*group_, std::move(intent));
}

void Member::WithMembership(const std::function<void(Membership&)>& use) {
  const MutexLock lock(mutex_);
  if (!closing_) use(runtime_->membership());
}

Status Member::shrink_abort() {
  const MutexLock lock(mutex_);
  return shrink_abort_;
}

std::shared_ptr<JoinListener> Member::listener() {
  const MutexLock lock(mutex_);
  return listener_;
}

// The old one goes outside the lock, since it waits for the node.
void Member::SetListener(std::shared_ptr<JoinListener> listener) {
  const MutexLock lock(mutex_);
  listener_.swap(listener);
}

Result<std::shared_ptr<JoinListener>> Member::OpenListener(bool listed) {
  const MutexLock lock(mutex_);
  if (closing_ || (shrinking_ && !listener_))
    return Status(Code::kFailedPrecondition, fmt::format("group \"{}\" is closed", group_->name));
  if (!listener_) {
    PLAIT_TRY(listener_,
              JoinListener::Create(runtime_->settings(), listed, *runtime_->bootstrap().roster,
                                   group_->members[group_->rank]));
  }
  return listener_;
}

bool Member::Hurried() {
  if (const auto& interrupted = runtime_->options().interrupted; interrupted && interrupted())
    hurried_.store(true, std::memory_order_relaxed);
  return hurried_.load(std::memory_order_relaxed);
}

void Member::AwaitEnd(Ending ending) {
  if (ended_.ready()) return;
  if (ending != Ending::kOrderly) hurried_.store(true, std::memory_order_relaxed);
  // The thread that closes may be this one, or be about to wait for it.
  if (!Runtime::InCallback()) {
    while (!ended_.WaitFor(std::chrono::milliseconds(50))) Hurried();
  } else if (ending == Ending::kOrderly) {
    engine().AwaitSends(*group_, {runtime_->settings().peer_timeout, [this] { return Hurried(); }});
  }
}

void Member::End(std::string_view reason, Ending ending, bool await_callbacks) {
  constexpr std::size_t kLongestReason = 4096;
  constexpr Duration kLinger = std::chrono::seconds(5);
  constexpr Duration kBriefLinger = std::chrono::milliseconds(250);
  if (runtime_->inherited()) return;
  if (MutexLock lock(mutex_); std::exchange(closing_, true)) {
    lock.unlock();
    return AwaitEnd(ending);
  }
  SetListener(nullptr);
  reason = reason.substr(0, kLongestReason);
  const bool orderly = ending == Ending::kOrderly;
  const Duration peer_timeout = runtime_->settings().peer_timeout;
  const auto hurried = [this] { return Hurried(); };
  if (orderly) engine().AwaitSends(*group_, {peer_timeout, hurried});

  const bool last = runtime_->has_one_member();
  const std::vector<int> buffered_to = engine().Close(*group_, reason, last);
  ProgressEngine::Linger linger = {std::max(kLinger, peer_timeout), hurried};
  if (!orderly)
    linger = {ending == Ending::kHurried && !buffered_to.empty() ? kLinger : kBriefLinger};
  if (!last) {
    runtime_->membership().Flush().WaitFor(Duration::max());
    engine().AwaitDelivery(buffered_to, linger);
  }
  if (await_callbacks && !Runtime::InCallback()) callbacks_->AwaitIdle();
  runtime_->RemoveMember(reason, orderly, linger);
  ending_.Set({});
}

}  // namespace plait
