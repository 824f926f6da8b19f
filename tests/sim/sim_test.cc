#include <gtest/gtest.h>

#include "sim/cluster.h"
#include "sim/recovery.h"
#include "sim/scenario.h"
#include "sim/seeds.h"
#include "status_matchers.h"

namespace plait::sim {
namespace {

TEST(Simulator, RandomProgramsEndRightOrNameTheCulprit) {
  const std::uint64_t first = Setting("SIM_FIRST_SEED", 1);
  const std::uint64_t count = Setting("SIM_SEEDS", 3000);
  int successes = 0;
  int failures = 0;
  int recoveries = 0;
  int violations = 0;
  for (std::uint64_t seed = first; seed < first + count && violations < 10; ++seed) {
    const Report report = RunScenario(seed);
    EXPECT_EQ(report.violation, "")
        << "replay: SIM_FIRST_SEED=" << seed << " SIM_SEEDS=1 ./dev test cpp -R sim";
    violations += report.violation.empty() ? 0 : 1;
    successes += report.successes;
    failures += report.failures;
    recoveries += report.recoveries;
  }
  EXPECT_TRUE(count < 100 || (successes > 100 && failures > 100 && recoveries > 100));
}

TEST(Simulator, LargeJobs) {
  for (int fault = 0; fault < kFaults; ++fault) {
    EXPECT_EQ(RunScenario(fault, 33 + fault, static_cast<Fault>(fault)).violation, "");
  }
  EXPECT_EQ(RunScenario(1, 256, Fault::kKill).violation, "");
}

TEST(Simulator, ASeedReplaysExactly) {
  EXPECT_EQ(RunScenario(5, 6).trace, RunScenario(5, 6).trace);
  EXPECT_NE(RunScenario(5, 6).trace, RunScenario(6, 6).trace);
}

TEST(Simulator, LinksOpenOnlyWhenNeeded) {
  Cluster cluster(1, 32);
  ASSERT_TRUE(cluster.Join());
  EXPECT_EQ(cluster.node(7).executor().peers().open().size(), 5U);
}

// Rank 0's first neighbours are all but ranks 3, 5, 6, 7, 9, 10, 11 and 13.
TEST(Simulator, ARankWhoseNeighboursHaveAllDiedStillHearsTheNews) {
  Cluster cluster(1, 16);
  ASSERT_TRUE(cluster.Join());
  for (const int rank : {1, 2, 4, 8, 12, 14, 15}) cluster.process(rank).Kill();
  cluster.node(9).Close("it is tired");
  cluster.world().RunUntil([] { return false; }, std::chrono::milliseconds(250));
  const auto& troubles = cluster.node(0).group().troubles;
  const auto ninth = std::ranges::find(troubles, 9, &Trouble::rank);
  ASSERT_EQ(troubles.size(), 8U);
  ASSERT_NE(ninth, troubles.end());
  EXPECT_EQ(ninth->departure->detail, "it is tired");
}

TEST(Simulator, AHostThatResumesToClosedConnectionsDoesNotGoOnAlone) {
  Recovery recovery;
  Cluster cluster(1, 3);
  ASSERT_TRUE(cluster.Join());
  recovery.Prepare(3, -1);
  World& world = cluster.world();
  cluster.process(0).SetSide(1);
  cluster.process(0).Freeze();
  world.Cut();
  for (const int rank : {1, 2}) recovery.Begin(cluster.process(rank), rank);
  world.RunUntil([] { return false; }, 2 * kPeerTimeout);
  EXPECT_EQ(recovery.course(1).members, (std::vector{1, 2}));
  for (const int rank : {1, 2}) cluster.node(rank).host().CloseSockets();
  world.RunUntil([] { return false; }, kPeerTimeout);
  world.Heal();
  cluster.process(0).Thaw();
  recovery.Begin(cluster.process(0), 0);
  ASSERT_TRUE(world.RunUntil([&] { return recovery.course(0).ended; }, kPeerTimeout));
  EXPECT_TRUE(FailedWith(recovery.course(0).failure, Code::kPeerFailed, {"this rank was dropped"}));
}

// It is long enough for ranks to dial past their silent neighbours, and to find no route.
TEST(Simulator, AnOutageShorterThanThePeerTimeoutDropsNoNeighbour) {
  Cluster cluster(1, 16);
  ASSERT_TRUE(cluster.Join());
  for (const int rank : {4, 5, 6}) cluster.process(rank).SetSide(1);
  cluster.world().Cut();
  cluster.world().RunUntil([] { return false; }, kPeerTimeout - std::chrono::seconds(2));
  cluster.world().Heal();
  cluster.world().RunUntil([] { return false; }, 3 * kPeerTimeout);
  for (int rank = 0; rank < 16; ++rank) EXPECT_OK(Executor::FailureOf(cluster.node(rank).group()));
}

TEST(Simulator, ARankThatIsCutOffFromALargeJobSoonKnowsThatItHasNoMajority) {
  Recovery recovery;
  Cluster cluster(1, 130);
  ASSERT_TRUE(cluster.Join());
  recovery.Prepare(cluster.size(), -1);
  cluster.process(0).SetSide(1);
  cluster.world().Cut();
  recovery.Begin(cluster.process(0), 0);
  ASSERT_TRUE(cluster.world().RunUntil([&] { return recovery.course(0).ended; }, 4 * kPeerTimeout));
  EXPECT_TRUE(FailedWith(recovery.course(0).failure, Code::kPeerFailed, {"no majority"}));
}

TEST(Simulator, AnIdleJobBlamesNobody) {
  Cluster cluster(1, 5);
  ASSERT_TRUE(cluster.Join());
  cluster.world().RunUntil([] { return false; }, 20 * kPeerTimeout);
  EXPECT_TRUE(cluster.node(0).group().troubles.empty());
}

}  // namespace
}  // namespace plait::sim
