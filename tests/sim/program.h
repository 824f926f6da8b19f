// A random program of calls, and each rank's record of making them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "sim/cluster.h"

namespace plait::sim {

class Program {
 public:
  // One rank's making of one line.
  struct Attempt {
    std::vector<int> input;
    std::vector<int> output;
    std::vector<int> output_at_end;
    int completions = 0;
    Status status;
    TimePoint made;
    TimePoint ended;
  };

  // The first line is a collective. With `any_source`, some receives take any.
  void Draw(World& world, int size, bool any_source);
  // Has `rank` pass another length in one of the collectives.
  void Spoil(World& world, int rank);
  // `through` runs once each of the rank's calls has ended.
  void Schedule(Process& process, GroupState& group, Duration delay, std::function<void()> through);

  std::size_t lines() const { return lines_.size(); }
  const Attempt& attempt(int rank, std::size_t line) const { return attempts_[rank][line]; }
  std::string Name(std::size_t line) const;
  // What is wrong with an attempt, whatever its status; or nothing.
  std::string Flaw(int rank, std::size_t index) const;

 private:
  // The same for all ranks. In a transfer, the root is the distance to the other rank.
  struct Line {
    Collective kind;
    std::size_t count;
    int root;
    ReduceOp op;
    CallOptions options;
    bool any_source;
  };

  Line DrawLine(World& world, Collective kind) const;
  std::pair<std::size_t, std::size_t> PartsOf(Collective kind) const;
  Future<> Make(Runtime& node, GroupState& group, std::size_t index);
  int Expected(int rank, std::size_t index, std::size_t i) const;

  int size_ = 0;
  std::vector<Line> lines_;
  std::vector<std::vector<Attempt>> attempts_;
  int odd_rank_ = -1;
  std::size_t odd_line_ = 0;
};

}  // namespace plait::sim
