// Random eager programs and random functions on simulated clusters, with and without faults.

#include <gtest/gtest.h>

#include "sim/seeds.h"
#include "sim/trial.h"
#include "status_matchers.h"

namespace plait::sim {
namespace {

using eager::RefPtr;

TEST(Remote, EagerProgramsAgreeWithASerialRun) {
  ForEachSeed([](std::uint64_t seed) {
    World world(seed);
    Trial trial(world);
    RunEagerProgram(trial);
    ASSERT_EQ(trial.fleet.Leftovers(), "");
  });
}

TEST(Remote, EagerProgramsWithAFaultEndNameItAndLeaveNothing) {
  ForEachSeed([](std::uint64_t seed) {
    World world(seed);
    Trial trial(world);
    trial.ScheduleFault();
    RunEagerProgram(trial);
    trial.ExpectRecovery();
  });
}

TEST(Remote, FunctionsAgreeOnOneDevicePartitionedAndFused) {
  ForEachSeed([](std::uint64_t seed) {
    World world(seed);
    Trial trial(world);
    const RandomFunction random = RandomFunction::Draw(trial.world);
    RunFunction(trial, random, {trial.devices[0]}, false);
    RunFunction(trial, random, trial.devices, false);
    RunFunction(trial, random, trial.devices, true);
    ASSERT_EQ(trial.fleet.Leftovers(), "");
  });
}

TEST(Remote, FunctionsWithAFaultEndNameItAndLeaveNothing) {
  ForEachSeed([](std::uint64_t seed) {
    World world(seed);
    Trial trial(world);
    const RandomFunction random = RandomFunction::Draw(trial.world);
    trial.ScheduleFault();
    RunFunction(trial, random, trial.devices, seed % 2 == 0);
    trial.ExpectRecovery();
  });
}

// The other worker is pulling a large value, and so may hear of the failure before the client does.
TEST(Remote, TheRootOfAFailedCallWinsOverWhatItCausesElsewhere) {
  GraphBuilder graph("f");
  const Symbol large = graph.Add("fill", {1}, {{"shape", 40'000}}, {"/task:0"});
  const Function function =
      *graph.Finish({graph.Add("sum", {large}, {}, {"/task:1"}),
                     graph.Add("gather", {large, graph.Add("sum", {large})})});
  ForEachSeed([&](std::uint64_t seed) {
    World world(seed);
    Trial trial(world);
    eager::Client& client = trial.client();
    const auto instance =
        function.impl()->Instantiate(client.context(), *client.cluster_view(), {}, {}, true);
    const RefPtr sum = client.Call(function.impl()->draft, instance, {}, {}, false).second[0];
    const Status error = trial.fleet.Fetch(sum).status();
    {
      auto& impl = *function.impl();
      const MutexLock lock(impl.mutex);
      impl.instances.clear();
    }
    ASSERT_TRUE(FailedWith(error, Code::kInvalidArgument, {"gather#", "out of range"}));
    ASSERT_EQ(error.task(), "/job:worker/task:0");
  });
}

TEST(Remote, AClientWithoutALeaseKeepsItsLinksWhileItIsStopped) {
  World world(1);
  Fleet fleet(world, 1, 1, {}, Duration());
  const std::vector<std::uint64_t> elements(33'000);
  for (int round = 0; round < 2; ++round) {
    const RefPtr ref = fleet.client().Upload(*Value::Copy(nullptr, Tensor::Of(elements)), {});
    ASSERT_OK(fleet.Fetch(ref).status());
    fleet.client_host().Freeze();
    world.RunUntil([] { return false; }, 3 * kSilence);
    EXPECT_EQ(fleet.worker(0).host.connections(), 1);
    fleet.client_host().Thaw();
  }
}

TEST(Remote, AClientThatVanishesLeavesNothingAfterItsLease) {
  ForEachSeed([](std::uint64_t seed) {
    World world(seed);
    Trial trial(world);
    eager::Refs held = {trial.Upload(1, trial.Anywhere())};
    for (int i = 0; i < 20; ++i) {
      held.push_back(
          trial.client().Run("add", {held.back(), held.front()}, {}, trial.Anywhere())[0]);
    }
    trial.Pause(trial.world.Delay() * trial.Draw(20));
    trial.fleet.client_host().Freeze();
    trial.Pause(kSilence - std::chrono::seconds(1));
    for (int task = 0; task < trial.workers; ++task) {
      ASSERT_EQ(trial.fleet.worker(task).worker.Stats().contexts, 1);
    }
    trial.Pause(kSilence);
    ASSERT_EQ(trial.fleet.worker(0).worker.Stats().contexts, 0);
    ASSERT_EQ(trial.fleet.Leftovers(false), "");
    trial.fleet.client_host().Thaw();
    trial.Pause(kSilence);
    ASSERT_TRUE(FailedWith(trial.fleet.Fetch(held.back()).status(), Code::kPeerFailed));
    ASSERT_EQ(trial.fleet.Leftovers(), "");
  });
}

}  // namespace
}  // namespace plait::sim
