// A backend's group, and its orderly end. Every method is thread-safe.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "plait/group.h"

namespace plait::c10d_adapter {

class Session {
 public:
  static std::shared_ptr<Session> Open(Group group, std::string alias);
  // For the end of the interpreter, which the library's threads must not outlive.
  static void CloseAll(const std::string& reason);

  Session(Group group, std::string alias);

  const Group& group() const { return group_; }
  // The name by which the program asked for the backend, and under which the profiler shows it.
  const std::string& alias() const { return alias_; }
  std::uint64_t NextNumber() { return ++calls_; }
  std::uint64_t calls() const { return calls_; }

  void NoteInFlight(const Future<>& latest);
  // Unless there is a reason to leave at once, collectives in flight get time to finish first.
  void Close(const std::string& reason);

 private:
  const Group group_;
  const std::string alias_;
  const int pid_;
  std::atomic<std::uint64_t> calls_{0};  // Publishes nothing.
  std::mutex mutex_;                     // Guards latest_.
  std::optional<Future<>> latest_;
};

}  // namespace plait::c10d_adapter
