// The real node and executor of one member of one group, in a simulated world. It does for them
// what Member and Driver do in a process.
#pragma once

#include <optional>

#include "collective/executor.h"
#include "sim/world.h"

namespace plait::sim {

inline constexpr Duration kPeerTimeout = std::chrono::seconds(10);
inline constexpr Duration kStallWarning = std::chrono::seconds(16);
inline constexpr Duration kDeadline = std::chrono::seconds(90);

class Runtime {
 public:
  Runtime(World& world, std::string address);
  ~Runtime();

  Future<> Connect(const std::shared_ptr<const Roster>& roster, int rank,
                   Duration deadline = kDeadline);
  Future<> Start(const Call& call);
  void Abort(std::string_view reason);
  Future<Survivors> Shrink(const Runtime& heir);
  // Closes the group as a process would. Unless it retires, its loop then ends.
  void Close(std::string_view reason, bool retire = false);

  Host& host() { return host_; }
  Executor& executor() { return *executor_; }
  GroupState& group() { return *group_; }
  bool started() const { return executor_.has_value(); }
  // Calls, messages and keys that are still kept, or were when it closed.
  std::size_t leftovers() const {
    return closed_ ? leftovers_ : executor_->in_flight() + executor_->leftovers();
  }
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  void Wake();
  void Step();
  bool Deliver();
  std::string Shutdown(std::string_view reason);

  const std::string address_;
  Host host_;
  Node node_;
  std::optional<Executor> executor_;
  GroupState* group_ = nullptr;
  Timer step_;
  Timer alarm_;
  bool awake_ = false;
  bool closed_ = false;
  std::size_t leftovers_ = 0;
  std::vector<std::string> warnings_;
};

}  // namespace plait::sim
