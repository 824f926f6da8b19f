#include "base/completion_executor.h"

#include <algorithm>

#include "base/event_loop.h"
#include "base/log.h"
#include "base/try.h"

namespace plait {
namespace {

constexpr std::size_t kStandingThreads = 2;

thread_local const CompletionExecutor* serving_executor = nullptr;
thread_local std::uint64_t running_task = 0;

}  // namespace

std::function<void()> CompletionExecutor::Queue::Wrap(std::function<void()> callback) {
  const std::uint64_t parent = serving_executor == executor_.get() ? running_task : 0;
  const MutexLock lock(executor_->mutex_);
  ++pending_;
  return [task = Task{std::move(callback), shared_from_this(), parent}]() mutable {
    const std::shared_ptr<CompletionExecutor> executor = task.queue->executor_;
    executor->Post(std::move(task));
  };
}

void CompletionExecutor::Queue::AwaitIdle() {
  MutexLock lock(executor_->mutex_);
  while (pending_ > 0) executor_->ran_.Wait(executor_->mutex_);
}

bool CompletionExecutor::InCallback() { return serving_executor != nullptr; }

Status CompletionExecutor::Start() {
  const MutexLock lock(mutex_);
  while (serving_ < kStandingThreads) PLAIT_RETURN_IF_ERROR(AddThread());
  return {};
}

Status CompletionExecutor::AddThread() {
  Result<std::thread> thread =
      StartThread("plait-callback", [self = shared_from_this()] { self->Serve(); });
  if (!thread.ok()) return thread.status();
  threads_.push_back(*std::move(thread));
  ++serving_;
  return {};
}

void CompletionExecutor::Stop(bool wait) {
  MutexLock lock(mutex_);
  stopping_ = true;
  work_.notify_all();
  while (wait && serving_ > 0) ran_.Wait(mutex_);
  std::vector<std::thread> threads = std::exchange(threads_, {});
  stopped_ = true;
  lock.unlock();
  for (std::thread& thread : threads) wait ? thread.join() : thread.detach();
}

void CompletionExecutor::Post(Task task) {
  MutexLock lock(mutex_);
  const std::uint64_t id = ++last_task_;
  if (stopped_ || serving_ == 0) return Run(id, std::move(task));
  if (task.parent != 0) children_.emplace(task.parent, id);
  waiting_.emplace(id, std::move(task));
  SeeToWaitingTasks();
}

// Only the latest turn counts: those before it have let it begin.
std::pair<std::uint64_t, TimePoint> CompletionExecutor::Next() const {
  if (waiting_.empty()) return {0, kNever};
  if (running_.empty()) return {waiting_.begin()->first, kNever};
  const Turn& turn = running_.back();
  if (const auto child = children_.lower_bound({turn.task, 0});
      child != children_.end() && child->first == turn.task) {
    return {child->second, kNever};
  }
  return {SystemClock().Now() >= turn.ends ? waiting_.begin()->first : 0, turn.ends};
}

void CompletionExecutor::SeeToWaitingTasks() {
  if (waiting_.empty()) return;
  if (serving_ > running_.size()) {
    if (timing_ == 0 || Next().first != 0) work_.notify_one();
  } else if (const Status added = stopped_ ? Status() : AddThread(); !added.ok()) {
    Log(LogLevel::kWarning, "a callback waits for another to end: {}", added.message());
  }
}

void CompletionExecutor::Serve() {
  serving_executor = this;
  MutexLock lock(mutex_);
  while (!stopping_ || !waiting_.empty()) {
    if (const auto [id, until] = Next(); id != 0) {
      Task task = std::move(waiting_.extract(id).mapped());
      children_.erase({task.parent, id});
      running_task = id;
      Run(id, std::move(task));
    } else if (until == kNever) {
      if (!Idle()) break;
    } else {
      ++timing_;
      work_.Wait(mutex_, until);
      --timing_;
    }
  }
  --serving_;
  work_.notify_all();
  ran_.notify_all();
}

bool CompletionExecutor::Idle() {
  const auto spare = [&] {
    mutex_.AssertHeld();
    return serving_ > kStandingThreads;
  };
  if (work_.Wait(mutex_, spare() ? SystemClock().Now() + longest_idle_ : kNever) || !spare() ||
      stopping_ || !waiting_.empty()) {
    return true;
  }
  const auto own = std::ranges::find(threads_, std::this_thread::get_id(), &std::thread::get_id);
  own->detach();
  threads_.erase(own);
  return false;
}

void CompletionExecutor::Run(std::uint64_t id, Task task) {
  const auto turn = running_.insert(running_.end(), {id, SystemClock().Now() + longest_turn_});
  SeeToWaitingTasks();
  mutex_.unlock();
  std::exchange(task.callback, nullptr)();
  mutex_.lock();
  running_.erase(turn);
  if (--task.queue->pending_ == 0) ran_.notify_all();
}

}  // namespace plait
