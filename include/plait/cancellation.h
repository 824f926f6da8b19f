// Cancelling many pieces of work with one call.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

namespace plait {

// A node in a tree of scopes: cancelling one cancels all below it and nothing above. Copies name
// the same scope, and every method is thread-safe.
class CancellationScope {
 public:
  using Token = std::uint64_t;

  CancellationScope();

  // A new scope below this one. It starts cancelled if this one is.
  CancellationScope Child() const;

  // Runs each registered callback once, under no lock. Later calls do nothing.
  void Cancel() const;
  bool cancelled() const;

  // Returns nothing once cancellation has begun: the caller must then fail its own work.
  std::optional<Token> Register(std::function<void()> callback) const;

  // After this the callback neither runs nor will. It waits for a running one, so code that a
  // callback can reach must use TryDeregister.
  void Deregister(Token token) const;

  // Never waits. Returns false if the callback has run or is running.
  bool TryDeregister(Token token) const;

 private:
  struct State;
  explicit CancellationScope(std::shared_ptr<State> state);
  std::shared_ptr<State> state_;
};

}  // namespace plait
