// Many groups on each node at once, and workers too, with a fault that must end only what it
// concerns.

#include <algorithm>
#include <deque>

#include "base/log.h"
#include "sim/program.h"
#include "sim/seeds.h"
#include "sim/trial.h"

namespace plait::sim {
namespace {

class ManyGroups {
 public:
  explicit ManyGroups(std::uint64_t seed)
      : cluster_(seed, 2 + static_cast<int>(seed % 7)),
        world_(cluster_.world()),
        harm_(static_cast<Harm>(world_.Draw(4))) {
    for (std::uint64_t left = 1 + world_.Draw(5); left > 0; --left) {
      Subgroup& group = groups_.emplace_back();
      for (int rank = 0; rank < cluster_.size(); ++rank) {
        if (world_.Draw(2) == 0 && rank + 1 < cluster_.size()) continue;
        group.ranks.insert(group.ranks.begin() + world_.Draw(group.ranks.size()), rank);
      }
      group.members.resize(group.ranks.size());
      group.program.Draw(world_, static_cast<int>(group.ranks.size()), false);
    }
    culprit_ = groups_[0].ranks[world_.Draw(groups_[0].ranks.size() - 1)];
  }

  // Returns how many calls failed.
  int Run() {
    EXPECT_TRUE(cluster_.Join());
    Begin();
    return Finish();
  }

  // The same while a client on one rank's node runs a program on workers on the others', the
  // culprit's among them.
  int RunBesideWorkers() {
    EXPECT_TRUE(cluster_.Join());
    std::vector<Host*> nodes(std::min(cluster_.size(), 4));
    for (int next = culprit_; Host * &node : nodes)
      node = &cluster_.node(next++ % cluster_.size()).host();
    Trial& trial = trial_.emplace(world_, nodes);
    if (harm_ > Harm::kNone)
      trial.fault = harm_ == Harm::kKill ? Fleet::Fault::kKill : Fleet::Fault::kFreeze;
    Begin();
    if (world_.Draw(1) == 0) {
      RunEagerProgram(trial);
    } else {
      RunFunction(trial, RandomFunction::Draw(world_), trial.devices, world_.Draw(1) == 0);
    }
    const int failures = Finish();
    EXPECT_EQ(trial.fleet.Leftovers(), "");
    return failures;
  }

 private:
  void Begin() {
    for (std::size_t index = 0; index < groups_.size(); ++index) {
      for (std::size_t rank = 0; rank < groups_[index].ranks.size(); ++rank) {
        ProcessOf(index, rank).main().After(10 * world_.Delay(), [=, this] { Make(index, rank); });
      }
    }
    world_.At(world_.now() + Duration(world_.Draw(1'500'000)), [this] { Strike(); });
  }

  int Finish() {
    const auto is_through = [&](const Subgroup& group) {
      for (std::size_t rank = 0; rank < group.ranks.size(); ++rank) {
        if (!group.members[rank].through && !Absent(group.ranks[rank])) return false;
      }
      return true;
    };
    const auto through = [&] { return struck_ && std::ranges::all_of(groups_, is_through); };
    EXPECT_TRUE(world_.RunUntil(through, 3 * kPeerTimeout)) << "a call hangs";
    world_.RunUntil([] { return false; }, std::chrono::milliseconds(100));
    for (std::size_t index = 0; index < groups_.size(); ++index) {
      for (std::size_t rank = 0; rank < groups_[index].ranks.size(); ++rank) Judge(index, rank);
    }
    for (int rank = 0; rank < cluster_.size(); ++rank) {
      if (Absent(rank)) continue;
      EXPECT_EQ(cluster_.node(rank).leftovers(), 0) << "on rank " << rank;
      EXPECT_FALSE(cluster_.node(rank).executor().peers().has_chores()) << "on rank " << rank;
    }
    return failures_;
  }

  // The first two strike the first group, and the last two a rank.
  enum class Harm : std::uint8_t { kAbort, kClose, kNone, kKill, kFreeze };
  struct Member {
    GroupState* state = nullptr;
    Status greeting;
    bool through = false;
  };
  struct Subgroup {
    std::vector<int> ranks;
    std::vector<Member> members;
    Program program;
  };

  Process& ProcessOf(std::size_t index, std::size_t rank) {
    return cluster_.process(groups_[index].ranks[rank]);
  }
  bool Absent(int rank) const { return struck_ && rank == culprit_ && harm_ > Harm::kNone; }

  void Make(std::size_t index, std::size_t rank) {
    Subgroup& group = groups_[index];
    Member& member = group.members[rank];
    Process& process = ProcessOf(index, rank);
    member.state = &process.first().AddSubgroup(std::to_string(index), group.ranks);
    const auto through = [this, &member, &process] {
      member.through = true;
      if (!member.greeting.ok() || world_.Draw(1) == 0)
        process.first().CloseSubgroup(*member.state, member.greeting.message());
    };
    const CallOptions options;
    process.first()
        .Start(*member.state, {.kind = Collective::kBarrier, .options = &options})
        .OnReady([&group, &member, &process, through](const Status& greeting) {
          member.greeting = greeting;
          if (!greeting.ok()) return process.main().Post(through);
          group.program.Schedule(process, *member.state, {}, through);
        });
  }

  void Strike() {
    Process& process = cluster_.process(culprit_);
    const Subgroup& first = groups_[0];
    GroupState* state =
        first.members[std::ranges::find(first.ranks, culprit_) - first.ranks.begin()].state;
    if (state == nullptr && harm_ < Harm::kNone)
      return void(world_.At(world_.now() + std::chrono::microseconds(100), [this] { Strike(); }));
    struck_ = true;
    if (harm_ == Harm::kAbort) process.first().Abort(*state, "by the test");
    if (harm_ == Harm::kClose) process.first().CloseSubgroup(*state, "by the test");
    if (harm_ == Harm::kKill) process.Kill();
    if (harm_ == Harm::kFreeze) process.Freeze();
    if (trial_) trial_->fleet.Inflict(trial_->fault, trial_->victim);
  }

  void Judge(std::size_t index, std::size_t rank) {
    const Subgroup& group = groups_[index];
    if (Absent(group.ranks[rank])) return;
    const auto place = std::ranges::find(group.ranks, culprit_);
    const bool concerned =
        harm_ < Harm::kNone ? index == 0 : harm_ > Harm::kNone && place != group.ranks.end();
    const auto check = [&](const Status& status) {
      if (status.ok()) return;
      ++failures_;
      const bool own = group.ranks[rank] == culprit_;
      EXPECT_TRUE(concerned && (own || std::ranges::equal(status.ranks(),
                                                          std::array{place - group.ranks.begin()})))
          << "harm " << static_cast<int>(harm_) << " at rank " << culprit_ << "; group " << index
          << ", rank " << rank << ": " << status.ToString();
    };
    check(group.members[rank].greeting);
    for (std::size_t line = 0; group.members[rank].greeting.ok() && line < group.program.lines();
         ++line) {
      EXPECT_EQ(group.program.Flaw(static_cast<int>(rank), line), "") << group.program.Name(line);
      check(group.program.attempt(static_cast<int>(rank), line).status);
    }
  }

  std::deque<Subgroup> groups_;  // The nodes end first, and may still complete calls as they do.
  Cluster cluster_;
  World& world_;
  std::optional<Trial> trial_;
  const Harm harm_;
  int culprit_ = 0;
  bool struck_ = false;
  int failures_ = 0;
};

// A call of a key is aborted in its queue, and comes to the front after another rank has left.
TEST(Simulator, AnAbortStaysTheCauseForAKeyAfterARankHasLeft) {
  EXPECT_GT(ManyGroups(19634).Run(), 0);
}

TEST(Simulator, AFaultEndsOnlyTheGroupsThatItConcerns) {
  SetLogLevel(LogLevel::kError);
  int failures = 0;
  ForEachSeed([&](std::uint64_t seed) { failures += ManyGroups(seed).Run(); });
  EXPECT_TRUE(Setting("SIM_SEEDS", 1000) < 100 || failures > 100);
}

TEST(Simulator, GroupsAndWorkersShareTheirNodes) {
  SetLogLevel(LogLevel::kError);
  int failures = 0;
  ForEachSeed([&](std::uint64_t seed) { failures += ManyGroups(seed).RunBesideWorkers(); });
  EXPECT_TRUE(Setting("SIM_SEEDS", 1000) < 100 || failures > 100);
}

}  // namespace
}  // namespace plait::sim
