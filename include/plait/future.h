// The one asynchronous primitive: a promise that is kept exactly once, and its future.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "plait/mutex.h"
#include "plait/status.h"

namespace plait {

using Duration = std::chrono::nanoseconds;
using TimePoint = std::chrono::steady_clock::time_point;

// Whatever does the work behind a future, which it knows by a ticket.
class Producer {
 public:
  virtual ~Producer() = default;
  // Lends the calling thread to the work until it has ended or `until` has come.
  virtual void Help(std::uint64_t ticket, TimePoint until) = 0;
  virtual void Cancel(std::uint64_t ticket) = 0;
  virtual void ExpireAfter(std::uint64_t /*ticket*/, Duration /*timeout*/) {}
};

// Runs a future's callbacks elsewhere than on the thread that keeps its promise.
class CallbackRunner {
 public:
  virtual ~CallbackRunner() = default;
  // Gives what sends `callback` on its way. That must be called exactly once.
  virtual std::function<void()> Wrap(std::function<void()> callback) = 0;
};

namespace internal {

class FutureState {
 public:
  FutureState(std::weak_ptr<Producer> producer, std::uint64_t ticket,
              std::shared_ptr<CallbackRunner> runner)
      : producer_(std::move(producer)), ticket_(ticket), runner_(std::move(runner)) {}

  bool ready() const { return ready_.load(std::memory_order_acquire); }
  bool WaitFor(Duration timeout);
  void OnReady(std::function<void()> callback);
  // Returns false, and does nothing, if the outcome exists.
  bool OnFailure(std::function<void()> callback);
  void Cancel();
  void ExpireAfter(Duration timeout);
  void Publish(bool failed);

 private:
  const std::weak_ptr<Producer> producer_;
  const std::uint64_t ticket_;
  const std::shared_ptr<CallbackRunner> runner_;
  std::atomic<bool> ready_{false};  // Publishes the outcome.
  Mutex mutex_;
  Condition became_ready_;
  std::vector<std::function<void()>> callbacks_ PLAIT_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> on_failure_ PLAIT_GUARDED_BY(mutex_);
};

template <typename Outcome>
struct FutureStateOf : FutureState {
  using FutureState::FutureState;
  std::optional<Outcome> outcome;
};

}  // namespace internal

template <typename T>
class Promise;

// An outcome that may not exist yet. Copies share it, and every method is thread-safe. Dropping a
// future does not stop the work.
template <typename T = void>
class [[nodiscard]] Future {
 public:
  using Outcome = std::conditional_t<std::is_void_v<T>, Status, Result<T>>;

  // A future that is ready from the start.
  static Future Ready(Outcome outcome);

  bool ready() const { return state_->ready(); }

  // Waits for the outcome, and helps with the work meanwhile.
  Outcome Wait() const {
    state_->WaitFor(Duration::max());
    return *state_->outcome;
  }

  // Returns whether the outcome came in time. If not, the work goes on and keeps its buffers.
  bool WaitFor(Duration timeout) const { return state_->WaitFor(timeout); }

  // Runs `callback` once with the outcome, under no lock: at once if that exists, and else on the
  // thread that ends the work. The callback must not throw.
  //
  // For a group's call that is a thread of the library's, and never one that starts or waits for a
  // call. Such callbacks run one at a time, in the order in which their calls ended, except that
  // one which takes more than 0.1 s, or has added another, lets those run beside it.
  void OnReady(std::function<void(const Outcome&)> callback) const {
    state_->OnReady(
        [state = state_, callback = std::move(callback)] { callback(*state->outcome); });
  }

  // The same, but only if the outcome is an error. Success then wakes no thread.
  void OnFailure(const std::function<void()>& callback) const {
    if (!state_->OnFailure(callback) && !state_->outcome->ok()) callback();
  }

  // Asks for the work to be given up. The outcome is then kCancelled, unless it was there first.
  void Cancel() const { state_->Cancel(); }

  // For a group's call: replaces its deadline by one that is so far from now, even if it is queued.
  void ExpireAfter(Duration timeout) const { state_->ExpireAfter(timeout); }

 private:
  friend class Promise<T>;
  using State = internal::FutureStateOf<Outcome>;
  explicit Future(std::shared_ptr<State> state) : state_(std::move(state)) {}
  std::shared_ptr<State> state_;
};

// The duty to produce an outcome. Destroying it unfulfilled fails its future with kInternal.
template <typename T = void>
class Promise {
 public:
  using Outcome = typename Future<T>::Outcome;

  explicit Promise(std::weak_ptr<Producer> producer = {}, std::uint64_t ticket = 0,
                   std::shared_ptr<CallbackRunner> runner = nullptr)
      : state_(std::make_shared<typename Future<T>::State>(std::move(producer), ticket,
                                                           std::move(runner))) {}
  Promise(Promise&&) noexcept = default;
  Promise& operator=(Promise&&) = delete;
  ~Promise() {
    if (state_) Set(Status(Code::kInternal, "a promise was dropped without an outcome"));
  }

  // Valid until Set.
  Future<T> future() const { return Future<T>(state_); }

  // Call at most once. Without a runner, callbacks run inside it, and may destroy this promise.
  void Set(Outcome outcome) {
    const auto state = std::move(state_);
    state->outcome.emplace(std::move(outcome));
    state->Publish(!state->outcome->ok());
  }

 private:
  std::shared_ptr<typename Future<T>::State> state_;
};

template <typename T>
Future<T> Future<T>::Ready(Outcome outcome) {
  Promise<T> promise;
  Future future = promise.future();
  promise.Set(std::move(outcome));
  return future;
}

}  // namespace plait
