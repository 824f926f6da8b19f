#include "plait/cancellation.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>

namespace plait {

struct CancellationScope::State {
  ~State() {
    if (parent) parent->TryDeregister(token_in_parent);
  }

  std::optional<CancellationScope> parent;
  Token token_in_parent = 0;

  std::mutex mutex;  // Guards everything below.
  std::condition_variable callback_returned;
  bool cancelled = false;
  Token last_token = 0;
  Token running = 0;
  std::map<Token, std::function<void()>> callbacks;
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
  std::unique_lock lock(state->mutex);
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
  const std::lock_guard lock(state_->mutex);
  return state_->cancelled;
}

std::optional<CancellationScope::Token> CancellationScope::Register(
    std::function<void()> callback) const {
  const std::lock_guard lock(state_->mutex);
  if (state_->cancelled) return std::nullopt;
  state_->callbacks.emplace(++state_->last_token, std::move(callback));
  return state_->last_token;
}

void CancellationScope::Deregister(Token token) const {
  if (TryDeregister(token)) return;
  std::unique_lock lock(state_->mutex);
  state_->callback_returned.wait(lock, [&] { return state_->running != token; });
}

bool CancellationScope::TryDeregister(Token token) const {
  std::unique_lock lock(state_->mutex);
  const auto entry = state_->callbacks.extract(token);
  lock.unlock();  // What the callback captured is destroyed under no lock.
  return !entry.empty();
}

}  // namespace plait
