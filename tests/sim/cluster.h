// A job of simulated processes.
#pragma once

#include <deque>

#include "sim/runtime.h"

namespace plait::sim {

// One rank. It has a runtime for the group that it began in, and one for each that it shrinks to.
class Process {
 public:
  Process(World& world, int rank);

  Runtime& first() { return nodes_.front(); }
  Runtime& AddNode();
  // Where the program runs.
  Host& main() { return main_; }

  void Freeze();
  void Thaw();
  void Kill();
  void SetSide(int side);
  bool killed() const { return killed_; }

 private:
  const int rank_;
  Host main_;
  std::deque<Runtime> nodes_;
  bool killed_ = false;
};

class Cluster {
 public:
  // Tasks and hosts are drawn from the seed. Every link is a stream.
  Cluster(std::uint64_t seed, int size);
  // Each rank is a process.
  Cluster(int size, int ranks_on_a_host, const Model& model);
  ~Cluster();

  // Runs start-up. Returns whether every rank got through it.
  bool Join(Duration deadline = kDeadline);

  World& world() { return world_; }
  Process& process(int rank) { return processes_[rank]; }
  Runtime& node(int rank) { return processes_[rank].first(); }
  int size() const { return static_cast<int>(processes_.size()); }
  const Roster& roster() const { return *roster_; }

 private:
  void Add(int host, int task);

  World world_;
  std::shared_ptr<Roster> roster_ = std::make_shared<Roster>();
  std::deque<Process> processes_;
};

}  // namespace plait::sim
