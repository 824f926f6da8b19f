// What simulated ranks do after a fault: shrink, and again if the new group fails, until a sum
// works.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "sim/cluster.h"

namespace plait::sim {

class Recovery {
 public:
  struct Course {
    bool begun = false;
    bool ended = false;
    Status failure;
    std::vector<int> members;  // Of its latest group, by their first ranks.
    int shrinks = 0;
    std::array<int, 1> sum = {};
    TimePoint began_at;
    TimePoint ended_at;
  };

  // `victim`, unless negative, is killed or cut off at about the time that it begins.
  void Prepare(int size, int victim, bool cut_off = false);
  // Does nothing the second time.
  void Begin(Process& process, int rank);

  const Course& course(int rank) const { return courses_[rank]; }
  // Two groups where there must be one, or a wrong sum.
  const std::string& violation() const { return violation_; }

 private:
  void Shrink(Process& process, int rank, Runtime& old);
  void Sum(Process& process, int rank, Runtime& node);
  void End(Process& process, int rank, Status failure);

  int victim_ = -1;
  bool cut_off_ = false;
  std::vector<Course> courses_;
  std::map<int, std::vector<int>> groups_;  // By the number of shrinks that led to it.
  std::string violation_;
};

}  // namespace plait::sim
