// The real membership and executor of one rank, in a simulated world. It does for them what
// Runtime, Member and ProgressEngine do in a process.
#pragma once

#include <optional>

#include "collective/engine/executor.h"
#include "membership/membership.h"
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
  Future<> Start(const Call& call) { return Start(*group_, call); }
  Future<> Start(GroupState& group, const Call& call);
  // It has yet to greet.
  GroupState& AddSubgroup(const std::string& name, const std::vector<int>& ranks);
  void Abort(GroupState& group, std::string_view reason);
  void CloseSubgroup(GroupState& group, std::string_view reason);
  void Abort(std::string_view reason) { Abort(*group_, reason); }
  Future<Survivors> Shrink(const Runtime& heir,
                           std::optional<std::vector<Roster::Member>> newcomers = {});
  // Closes all groups as a process would. Unless it `stays` to answer, its loop then ends.
  void Close(std::string_view reason, bool stays = false);

  const std::string& address() const { return address_; }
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
  void Close(GroupState& group, std::string_view reason, bool last);
  void CloseGroups(std::string_view reason);

  const std::string address_;
  Host host_;
  Membership membership_;
  std::optional<Executor> executor_;
  std::shared_ptr<GroupState> group_;
  std::vector<std::shared_ptr<GroupState>> subgroups_;
  Timer step_;
  Timer alarm_;
  const Host::Hearer hearer_ = host_.OnTraffic([this] { Wake(); });
  bool awake_ = false;
  bool closed_ = false;
  std::size_t leftovers_ = 0;
  std::vector<std::string> warnings_;
};

}  // namespace plait::sim
