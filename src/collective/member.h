// One rank's membership of one group, which is what a Group is a handle on.
#pragma once

#include <memory>

#include "base/mutex.h"
#include "collective/join_listener.h"
#include "collective/runtime.h"

namespace plait {

// Thread-safe.
class Member {
 public:
  Member(std::shared_ptr<Runtime> runtime, std::shared_ptr<GroupState> group);
  ~Member() { Close(""); }

  // They outlast Close.
  Runtime& runtime() const { return *runtime_; }
  ProgressEngine& engine() const { return runtime_->engine(); }
  GroupState& group() const { return *group_; }

  // See ProgressEngine.
  template <typename T>
  Future<T> Start(const Call& call) const {
    return engine().Start<T>(*group_, call, callbacks_);
  }
  // The barrier that is every group's call #0.
  Future<> Greet() const;

  // The group has yet to greet.
  Result<std::shared_ptr<Group::Impl>> AddSubgroup(const std::string& name,
                                                   std::span<const int> ranks, Duration timeout);

  void Abort(std::string_view reason);
  // Ends the group, and gives the outcome of the survivors' agreement. It fails if called again.
  Future<Survivors> BeginShrinking(Intent intent);
  // Gives `use` the membership, unless the member is closing.
  void WithMembership(const std::function<void(Membership&)>& use);
  // Not good once Abort has been called since shrinking began.
  Status shrink_abort();

  // Null if it has none. It passes to the member of the next epoch.
  std::shared_ptr<JoinListener> listener();
  void SetListener(std::shared_ptr<JoinListener> listener);
  // Makes one if there is none. See JoinListener::Create.
  Result<std::shared_ptr<JoinListener>> OpenListener(bool listed);
  // How many of the last ranks are new.
  std::atomic<int>& newcomers() { return newcomers_; }

  // Of these two only the first call does anything, and later ones wait for it.
  void Close(std::string_view reason, bool finish_sends = false, bool await_callbacks = true) {
    End(reason, finish_sends || reason.empty() ? Ending::kOrderly : Ending::kHurried,
        await_callbacks);
  }
  void CloseAfterShrinking() { End("it has shrunk the group", Ending::kSuperseded, true); }

 private:
  enum class Ending : std::uint8_t { kOrderly, kHurried, kSuperseded };

  void End(std::string_view reason, Ending ending, bool await_callbacks);
  void AwaitEnd(Ending ending);
  // Whether to stop waiting for other ranks in closing. Once it is true, it stays so.
  bool Hurried();

  const std::shared_ptr<Runtime> runtime_;
  const std::shared_ptr<GroupState> group_;
  const std::shared_ptr<CompletionExecutor::Queue> callbacks_;
  std::atomic<bool> hurried_{false};  // Publishes nothing.
  std::atomic<int> newcomers_{0};     // Publishes nothing.
  Promise<> ending_;
  const Future<> ended_ = ending_.future();
  Mutex mutex_;
  bool closing_ PLAIT_GUARDED_BY(mutex_) = false;
  bool shrinking_ PLAIT_GUARDED_BY(mutex_) = false;
  Status shrink_abort_ PLAIT_GUARDED_BY(mutex_);
  std::shared_ptr<JoinListener> listener_ PLAIT_GUARDED_BY(mutex_);
};

struct Group::Impl : Member {
  using Member::Member;
};

}  // namespace plait
