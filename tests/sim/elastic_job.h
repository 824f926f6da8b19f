// A simulated job whose ranks sum in steps, shrink after a failure, and grow between steps. It does
// for the real JoinService, JoinClient and Agreement what epoch.cc and join.cc do in a process.
#pragma once

#include <deque>
#include <map>

#include "membership/join_client.h"
#include "membership/join_service.h"
#include "sim/cluster.h"

namespace plait::sim {

class ElasticJob {
 public:
  struct Rank {
    Rank(World& world, int number) : id(number), process(world, number) {}
    bool alive() const { return !process.killed() && failure.ok(); }

    const int id;  // It serves as the pid.
    Process process;
    std::optional<JoinService> service;
    std::optional<JoinClient> client;
    Runtime* node = nullptr;  // Null until it is a member.
    std::shared_ptr<const Roster> roster;
    std::array<int, 1> sum = {};
    std::array<std::uint8_t, 1> wanted = {};
    TimePoint summed_at = TimePoint::min();  // When the last sum that worked in this epoch began.
    Status failure;                          // With which it has left.
  };

  ElasticJob(std::uint64_t seed, int size);
  ~ElasticJob();

  // It dials the addresses of all who have been members so far.
  Rank& AddNewcomer(std::string token = "token");

  World& world() { return world_; }
  std::deque<Rank>& ranks() { return ranks_; }
  // Two successors of one epoch, two rosters for one, or a wrong sum.
  const std::string& violation() const { return violation_; }
  // Whether all who live are members of one epoch that has no others, and have summed in it since.
  bool Settled(TimePoint since) const;

  // Runs whenever a rank enters an agreement, and may strike.
  std::function<void()> on_agreement;
  Duration between_steps = std::chrono::microseconds(500);

 private:
  template <typename T, typename Next>
  void Then(Rank& rank, const Future<T>& future, const Next& next);
  void Dial(Rank& rank, const std::string& token);
  void Enter(Rank& rank, Runtime& node, const Survivors& survivors);
  void Step(Rank& rank);
  void Poll(Rank& rank);
  void Agree(Rank& rank, bool grows);
  void Record(const std::string& key, const Roster& roster);

  World world_;
  std::deque<Rank> ranks_;
  std::vector<std::string> addresses_;
  std::map<std::string, std::string> known_;
  std::string violation_;
};

}  // namespace plait::sim
