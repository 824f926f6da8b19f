#include <gtest/gtest.h>

#include <cstdlib>

#include "sim/cluster.h"
#include "sim/scenario.h"

namespace plait::sim {
namespace {

std::uint64_t Setting(const char* name, std::uint64_t otherwise) {
  const char* value = std::getenv(name);
  return value == nullptr ? otherwise : std::stoull(value);
}

TEST(Simulator, RandomProgramsEndRightOrNameTheCulprit) {
  const std::uint64_t first = Setting("SIM_FIRST_SEED", 1);
  const std::uint64_t count = Setting("SIM_SEEDS", 2000);
  int successes = 0;
  int failures = 0;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    const Report report = RunScenario(seed);
    ASSERT_EQ(report.violation, "")
        << "replay: SIM_FIRST_SEED=" << seed << " SIM_SEEDS=1 ./dev test cpp -R sim";
    successes += report.successes;
    failures += report.failures;
  }
  EXPECT_TRUE(count < 100 || (successes > 100 && failures > 100));
}

TEST(Simulator, LargeJobs) {
  for (const int size : {33, 64, 100}) EXPECT_EQ(RunScenario(size, size).violation, "") << size;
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

TEST(Simulator, AnIdleJobBlamesNobody) {
  Cluster cluster(1, 5);
  ASSERT_TRUE(cluster.Join());
  cluster.world().RunUntil([] { return false; }, 20 * kPeerTimeout);
  EXPECT_TRUE(cluster.node(0).executor().peers().troubles().empty());
}

}  // namespace
}  // namespace plait::sim
