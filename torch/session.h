// A backend's group, and its orderly end. Every method is thread-safe.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "plait/group.h"
#include "plait/mutex.h"

namespace plait::c10d_adapter {

class Session : public std::enable_shared_from_this<Session> {
 public:
  // `on_failure` runs once, when a call finds that the group has ended.
  static std::shared_ptr<Session> Open(Group group, std::string alias,
                                       std::function<void()> on_failure);
  static std::vector<std::shared_ptr<Session>> All();
  // As at the end of the interpreter, which the library's threads must not outlive.
  static void CloseAll(const std::string& reason, const Session* except);

  Session(Group group, std::string alias, std::function<void()> on_failure);

  const Group& group() const { return group_; }
  // The name by which the program asked for the backend, and under which the profiler shows it.
  const std::string& alias() const { return alias_; }
  std::uint64_t NextNumber() { return ++calls_; }
  std::uint64_t calls() const { return calls_; }

  std::uint64_t NextSparseNumber() { return ++sparse_calls_; }

  // A group ends its calls in order, but a sparse sum goes on beside later ones. So these two give
  // a future with the outcome of `call` that is also not ready before the earlier sparse sums.
  Future<> NoteInFlight(const Future<>& call);
  Future<> NoteSparse(const Future<>& call);
  std::optional<Future<>> sparse_in_flight();
  // The collective that was started last, and so ends last.
  std::optional<Future<>> latest();
  // For a send or a receive that the program may wait for inside PyTorch.
  void NoteAwaited(const Future<>& transfer);
  // Those, and the latest collective. Some may have ended.
  std::vector<Future<>> awaited();
  void NoteFailure();

  // Without a reason, or if `orderly`, calls in flight get time to finish first.
  void Close(const std::string& reason, bool orderly = false);

 private:
  const Group group_;
  const std::string alias_;
  const std::function<void()> on_failure_;
  const int pid_;
  std::atomic<std::uint64_t> calls_{0};         // Publishes nothing.
  std::atomic<std::uint64_t> sparse_calls_{0};  // Publishes nothing.
  std::atomic<bool> failed_{false};             // Publishes nothing.
  internal::Mutex mutex_;
  std::optional<Future<>> latest_ PLAIT_GUARDED_BY(mutex_);
  std::optional<Future<>> latest_sparse_ PLAIT_GUARDED_BY(mutex_);
  std::vector<Future<>> transfers_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::c10d_adapter
