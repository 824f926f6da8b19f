// What all the groups of one rank of a job share: its membership on the process's node, its
// executor under a progress engine, and the threads for callbacks. It ends with the last of them.
#pragma once

#include <memory>
#include <vector>

#include "base/completion_executor.h"
#include "base/mutex.h"
#include "bootstrap/bootstrap.h"
#include "collective/engine/progress_engine.h"
#include "membership/membership.h"
#include "plait/init.h"

namespace plait {

class Runtime {
 public:
  // In a forked child it is never destroyed: its threads did not come along.
  static Result<std::shared_ptr<Runtime>> Create();

  // Before Start for RunBootstrap, and after it for a member that has not been removed.
  Membership& membership() { return *membership_; }

  struct Started {
    std::shared_ptr<GroupState> world;  // It needs a Member.
    Future<> connected;                 // Ready when the overlay stands.
  };
  Result<Started> Start(const Bootstrap& bootstrap, int rank, const Settings& settings,
                        const InitOptions& options, std::shared_ptr<LocalHub> hub);

  // After Start. They outlast the members.
  ProgressEngine& engine() const { return *engine_; }
  const std::shared_ptr<CompletionExecutor>& completions() const { return completions_; }
  const InitOptions& options() const { return options_; }
  const Settings& settings() const { return settings_; }
  const Bootstrap& bootstrap() const { return bootstrap_; }

  bool inherited() const { return fork_depth_ != fork_depth.load(std::memory_order_relaxed); }
  // Whether callbacks may be waiting for this thread, which then must not wait for them.
  static bool InCallback() {
    return CompletionExecutor::InCallback() || ProgressEngine::Completing();
  }

  // The rest is thread-safe.

  void AddMember();
  bool has_one_member();
  // With the last, the rank leaves the job.
  void RemoveMember(std::string_view reason, bool orderly, const ProgressEngine::Linger& linger);

  // For a group that has shrunk from one of `old`. If that has dropped a rank which may still run,
  // its membership goes on answering for as long as this one lasts, or for several more such
  // epochs.
  void Succeed(Runtime& old, bool dropped_any);

 private:
  Runtime(std::shared_ptr<Node> node, Doorbell doorbell);
  void End(std::string_view reason, bool orderly, const ProgressEngine::Linger& linger);

  const std::uint32_t fork_depth_;
  Doorbell doorbell_;  // For the engine. Others can still be told of a shortage before Start.
  InitOptions options_;
  Settings settings_;
  Bootstrap bootstrap_;
  std::shared_ptr<ProgressEngine> engine_;
  const std::shared_ptr<CompletionExecutor> completions_ = std::make_shared<CompletionExecutor>();

  Mutex mutex_;  // Also guards changes of node_ and membership_.
  int members_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::shared_ptr<Node> node_;
  std::vector<std::shared_ptr<Membership>> predecessors_ PLAIT_GUARDED_BY(mutex_);
  std::shared_ptr<Membership> membership_;
};

}  // namespace plait
