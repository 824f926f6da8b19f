// The real mesh and executor of every rank, in a simulated world.
#pragma once

#include <deque>

#include "collective/executor.h"
#include "sim/world.h"

namespace plait::sim {

inline constexpr Duration kPeerTimeout = std::chrono::seconds(4);

class Node {
 public:
  Node(World& world, const std::shared_ptr<const Roster>& roster, int rank);
  ~Node();

  Future<> Connect();
  Future<> Start(const Call& call);
  void Abort(std::string_view reason);
  // Closes the group as a process would, and then ends.
  void Leave();

  Host& host() { return host_; }
  Executor& executor() { return executor_; }
  GroupState& group() { return group_; }

 private:
  void Wake();
  void Step();
  bool Deliver();

  const std::shared_ptr<const Roster> roster_;
  const int rank_;
  Host host_;
  Mesh mesh_;
  Executor executor_;
  GroupState& group_;
  Timer step_;
  Timer alarm_;
  bool awake_ = false;
};

class Cluster {
 public:
  // Tasks and hosts are drawn from the seed. Every link is a stream.
  Cluster(std::uint64_t seed, int size);

  // Runs start-up. Returns whether every rank got through it.
  bool Join();

  World& world() { return world_; }
  Node& node(int rank) { return nodes_[rank]; }
  int size() const { return static_cast<int>(nodes_.size()); }

 private:
  World world_;
  std::deque<Node> nodes_;
};

}  // namespace plait::sim
