#include "plait/cancellation.h"

#include <map>
#include <utility>

#include "base/mutex.h"

namespace plait {

struct CancellationScope::State {
  ~State() {
    if (parent) parent->TryDeregister(token_in_parent);
  }

  std::optional<CancellationScope> parent;
  Token token_in_parent = 0;

  Mutex mutex;
  Condition callback_returned;
  bool cancelled PLAIT_GUARDED_BY(mutex) = false;
  Token last_token PLAIT_GUARDED_BY(mutex) = 0;
  Token running PLAIT_GUARDED_BY(mutex) = 0;
  std::map<Token, std::function<void()>> callbacks PLAIT_GUARDED_BY(mutex);
};

CancellationScope::CancellationScope() : state_(std::make_shared<State>()) {}

CancellationScope::CancellationScope(std::shared_ptr<State> state) : state_(std::move(state)) {}

CancellationScope CancellationScope::Child() const {
  CancellationScope child;
  const std::optional<Token> token = Register([weak = std::weak_ptr(child.state_)] {
    if (auto state = weak.lock()) CancellationScope(std::move(state)).Cancel();
  });
  if (token) {
    child.state_->parent = *this;
    child.state_->token_in_parent = *token;
  } else {
    child.Cancel();
  }
  return child;
}

void CancellationScope::Cancel() const {
  const std::shared_ptr<State> state = state_;  // A callback may destroy *this.
  MutexLock lock(state->mutex);
  if (std::exchange(state->cancelled, true)) return;
  while (!state->callbacks.empty()) {
    auto entry = state->callbacks.extract(state->callbacks.begin());
    state->running = entry.key();
    lock.unlock();
    entry.mapped()();
    entry = {};
    lock.lock();
    state->running = 0;
    state->callback_returned.notify_all();
  }
}

bool CancellationScope::cancelled() const {
  const MutexLock lock(state_->mutex);
  return state_->cancelled;
}

std::optional<CancellationScope::Token> CancellationScope::Register(
    std::function<void()> callback) const {
  const MutexLock lock(state_->mutex);
  if (state_->cancelled) return std::nullopt;
  state_->callbacks.emplace(++state_->last_token, std::move(callback));
  return state_->last_token;
}

void CancellationScope::Deregister(Token token) const {
  if (TryDeregister(token)) return;
  MutexLock lock(state_->mutex);
  while (state_->running == token) state_->callback_returned.Wait(state_->mutex);
}

bool CancellationScope::TryDeregister(Token token) const {
  MutexLock lock(state_->mutex);
  const auto entry = state_->callbacks.extract(token);
  lock.unlock();  // What the callback captured is destroyed under no lock.
  return !entry.empty();
}

}  // namespace plait
