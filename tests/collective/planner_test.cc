#include "collective/algorithms/planner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "collective/algorithms/ring.h"
#include "collective/algorithms/tree.h"
#include "collective/calls.h"

namespace plait {
namespace {

Topology Tasks(const std::vector<int>& sizes) {
  return {.size = std::reduce(sizes.begin(), sizes.end()), .task_sizes = sizes};
}

Topology OnHosts(const std::vector<int>& host_of) {
  Topology topology = Tasks(std::vector(host_of.size(), 1));
  topology.hosts = std::ranges::max(host_of) + 1;
  topology.shared_memory = false;
  topology.host_of = host_of;
  return topology;
}

// Only the sizes of the tensors are read.
Plan PlanOf(const Topology& topology, int rank, Collective kind, std::int64_t count,
            Algorithm algorithm = Algorithm::kAuto) {
  int anywhere = 0;
  const Tensor one(&anywhere, DType::kInt32, {count});
  const Parts all = Tensor(&anywhere, DType::kInt32, {count * topology.size});
  const CallOptions options = {.algorithm = algorithm};
  const Calls calls = {rank, topology.size, options};
  const std::array choices = {calls.AllReduce(one, one, ReduceOp::kSum),
                              calls.Broadcast(one, 1),
                              calls.AllGather(one, all),
                              calls.Reduce(one, 1, ReduceOp::kSum),
                              calls.ReduceScatter(all, one, ReduceOp::kSum),
                              calls.Gather(one, all, 1),
                              calls.Scatter(all, one, 1),
                              calls.AllToAll(all, all)};
  return MakePlan(topology, rank, *std::ranges::find(choices, kind, &Call::kind));
}

TEST(Ring, OffsetsRotateAndReverseInsideEachTask) {
  EXPECT_EQ(RingOrder(Tasks({4, 4}), 0), (std::vector{0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(RingOrder(Tasks({4, 4}), 2), (std::vector{2, 3, 0, 1, 6, 7, 4, 5}));
  EXPECT_EQ(RingOrder(Tasks({4, 4}), -1), (std::vector{2, 1, 0, 3, 6, 5, 4, 7}));
  EXPECT_EQ(RingOrder(Tasks({3, 1, 2}), -4), (std::vector{1, 0, 2, 3, 5, 4}));
  EXPECT_EQ(RingOrder(Tasks({1, 1, 1}), INT_MIN), (std::vector{0, 1, 2}));
}

TEST(Ring, DefaultSubdivisionsBringFieldsToFourMebibytes) {
  EXPECT_EQ(DefaultSubdivisions(Tasks({4, 4}), 32 << 20), 1);
  EXPECT_EQ(DefaultSubdivisions(Tasks({4, 4}), (32 << 20) + 1), 2);
  EXPECT_EQ(DefaultSubdivisions(Tasks({4, 4}), 1 << 30), 8);
  EXPECT_EQ(DefaultOffsets(Tasks({4, 4}), 2), (std::vector{0, -2}));
  EXPECT_EQ(DefaultOffsets(Tasks({4, 4}), 3), (std::vector{0, -1, 2}));
}

TEST(Ring, AFieldGoesRoundTwiceAndIsFinishedOnce) {
  EXPECT_EQ(PlanOf(Tasks({1, 1, 1}), 1, Collective::kAllReduce, 40, Algorithm::kRing).ToString(),
            "ring\n"
            "[0, 16): in+0 -> 2; 0;\n"
            "[16, 32): in -> 2; 0 -> 2;\n"
            "[32, 40): in+0 final -> 2;");
}

// Both algorithms reduce in rank order, whereas those of a larger group differ in theirs.
TEST(Planner, SharingCoresChangesOnlyWhatKeepsTheBits) {
  const auto chosen = [](int size, bool crowded) {
    Topology topology = Tasks(std::vector(size, 1));
    topology.crowded = crowded;
    return PlanOf(topology, 0, Collective::kAllReduce, 16 << 10, Algorithm::kAuto).algorithm;
  };
  EXPECT_EQ(chosen(8, false), Algorithm::kDirect);
  EXPECT_EQ(chosen(8, true), Algorithm::kOneShot);
  EXPECT_EQ(chosen(9, true), chosen(9, false));
}

TEST(Ring, EachRankSendsTwiceItsShare) {
  std::size_t sent = 0;
  for (const Lane& lane : RingAllReduce(Tasks({3, 2}), 2, 3200, 4, std::vector{0, -1})) {
    for (const Step& step : lane.steps) sent += lane.count * step.targets.size();
  }
  EXPECT_EQ(sent, 3200U * 2 * 4 / 5);
}

TEST(Tree, AllRootsUseTheSameFewEdges) {
  const Topology topology = Tasks(std::vector(100, 1));
  std::set<int> peers;
  for (int root = 0; root < topology.size; ++root) {
    const Step step = TreeBroadcast(topology, 7, 1, root)[0].steps[0];
    peers.insert(step.sources.begin(), step.sources.end());
    peers.insert(step.targets.begin(), step.targets.end());
  }
  EXPECT_EQ(peers, (std::set{3, 15, 16}));
}

TEST(Tree, EveryRankReceivesOnceAndEveryTaskIsEnteredOnce) {
  const std::vector<int> task_of = {0, 0, 0, 0, 0, 1, 2, 2, 3, 3, 3};
  const Topology topology = Tasks({5, 1, 2, 3});
  for (int root = 0; root < topology.size; ++root) {
    int crossings = 0;
    for (int rank = 0; rank < topology.size; ++rank) {
      const Step step = TreeBroadcast(topology, rank, 1, root)[0].steps[0];
      ASSERT_EQ(step.sources.size(), rank == root ? 0U : 1U);
      if (rank != root && task_of[step.sources[0]] != task_of[rank]) ++crossings;
    }
    EXPECT_EQ(crossings, 3);
  }
}

// As a launcher places ranks that maps by socket: 2 nodes, each with 3 caches of 2 ranks.
Topology RoundRobin() {
  Topology topology = Tasks(std::vector(12, 1));
  for (int rank = 0; rank < topology.size; ++rank)
    topology.locality_of.push_back({rank % 2, rank % 6});
  return topology;
}

TEST(Planner, MovesEnterEachNodeAndEachCacheOnce) {
  const Topology topology = RoundRobin();
  const auto crossings = [&](Collective kind, Algorithm algorithm, int Locality::* level) {
    int count = 0;
    for (int rank = 0; rank < topology.size; ++rank) {
      // In an all-gather that is the lane of rank 0's part.
      const Plan plan = PlanOf(topology, rank, kind, 1 << 20, algorithm);
      for (const int source : plan.lanes[0].steps[0].sources)
        count += topology.locality_of[source].*level != topology.locality_of[rank].*level ? 1 : 0;
    }
    return count;
  };
  for (const auto& [kind, algorithm] : {std::pair{Collective::kBroadcast, Algorithm::kAuto},
                                        {Collective::kAllGather, Algorithm::kAuto},
                                        {Collective::kAllGather, Algorithm::kHierarchical}}) {
    EXPECT_EQ(crossings(kind, algorithm, &Locality::node), 1);
    EXPECT_EQ(crossings(kind, algorithm, &Locality::cache), 5);
  }
}

TEST(Planner, WhereRanksAreBoundChangesNoReduction) {
  for (const Collective kind :
       {Collective::kAllReduce, Collective::kReduce, Collective::kReduceScatter}) {
    for (const Algorithm algorithm : AlgorithmsFor(kind)) {
      for (int rank = 0; rank < 12; ++rank) {
        EXPECT_EQ(PlanOf(RoundRobin(), rank, kind, 1 << 20, algorithm).ToString(),
                  PlanOf(Tasks(std::vector(12, 1)), rank, kind, 1 << 20, algorithm).ToString());
      }
    }
  }
}

// By sender, receiver, tag and whether it is inline.
using Flows = std::map<std::tuple<int, int, std::uint32_t, bool>, std::size_t>;

void AddFlows(const Plan& plan, int rank, Flows& sends, Flows& receives) {
  for (const bool inlined : {true, false}) {
    for (const Lane& lane : inlined ? plan.inline_lanes : plan.lanes) {
      for (const Step& step : lane.steps) {
        const std::size_t count = step.credit ? 0 : lane.count;
        for (const int to : step.targets) {
          EXPECT_TRUE(sends.try_emplace({rank, to, step.send_tag, inlined}, count).second);
        }
        for (const int from : step.sources) {
          EXPECT_TRUE(from < 0 ||
                      receives.try_emplace({from, rank, step.receive_tag, inlined}, count).second);
        }
      }
    }
  }
}

TEST(Planner, EverySendMeetsOneReceiveOfTheSameSize) {
  for (const Topology& topology :
       {RoundRobin(), Tasks({2}), Tasks({1, 2}), Tasks({3, 1, 2}), Tasks({4, 4, 5}),
        OnHosts({0, 1, 0, 1}), OnHosts({0, 0, 0, 0, 0, 0, 0, 1, 2, 2}),
        OnHosts({0, 1, 2, 3, 4, 5, 1, 1, 4})}) {
    for (int number = 0; number <= static_cast<int>(Collective::kAllToAll); ++number) {
      const auto kind = static_cast<Collective>(number);
      for (const Algorithm algorithm : AlgorithmsFor(kind)) {
        for (const std::int64_t count : {1, 17, 100003}) {
          Flows sends;
          Flows receives;
          for (int rank = 0; rank < topology.size; ++rank) {
            AddFlows(PlanOf(topology, rank, kind, count, algorithm), rank, sends, receives);
          }
          EXPECT_EQ(sends, receives) << Name(kind) << " by " << Name(algorithm);
        }
      }
    }
  }
}

TEST(Planner, AReduceScatterSendsAllButItsOwnPart) {
  Flows sends;
  Flows receives;
  AddFlows(PlanOf(Tasks({2, 3}), 1, Collective::kReduceScatter, 100000), 1, sends, receives);
  std::size_t total = 0;
  for (const auto& [flow, count] : sends) total += count;
  EXPECT_EQ(total, 400000U);
}

TEST(Planner, NoCallEntersAHostMoreThanItMust) {
  constexpr std::int64_t kCount = 1 << 20;
  const Topology topology = OnHosts({0, 1, 2, 1, 1, 2, 1, 1, 1});
  const std::map<Collective, std::size_t> tensors = {{Collective::kAllReduce, 2 * 2},
                                                     {Collective::kBroadcast, 2},
                                                     {Collective::kReduce, 2},
                                                     {Collective::kAllGather, 2 * 9},
                                                     {Collective::kReduceScatter, 2 * 9}};
  for (const auto& [kind, expected] : tensors) {
    Flows sends;
    Flows receives;
    for (int rank = 0; rank < topology.size; ++rank)
      AddFlows(PlanOf(topology, rank, kind, kCount), rank, sends, receives);
    std::size_t crossing = 0;
    for (const auto& [flow, count] : sends) {
      if (topology.host_of[std::get<0>(flow)] != topology.host_of[std::get<1>(flow)])
        crossing += count;
    }
    EXPECT_EQ(crossing, expected * kCount) << Name(kind);
  }
}

TEST(Planner, NoReductionNeedsMoreLinksInALargerJob) {
  for (const int on_a_host : {1, 8, 100, 1000}) {
    std::vector<int> host_of(1000);
    for (int rank = 0; int& host : host_of) host = rank++ / on_a_host;
    for (const Collective kind :
         {Collective::kAllReduce, Collective::kReduce, Collective::kReduceScatter}) {
      for (const std::int64_t count : {1 << 14, 1 << 26}) {
        Flows sends;
        Flows receives;
        AddFlows(PlanOf(OnHosts(host_of), 3, kind, count), 3, sends, receives);
        std::set<int> peers;
        for (const auto& [flow, size] : sends) peers.insert(std::get<1>(flow));
        for (const auto& [flow, size] : receives) peers.insert(std::get<0>(flow));
        EXPECT_LE(peers.size(), 24U) << Name(kind) << " with " << on_a_host << " on a host";
      }
    }
  }
}

TEST(Planner, LargeGroupsTalkToLogarithmicallyManyRanks) {
  const Topology topology = Tasks(std::vector(1000, 1));
  std::size_t peers = 0;
  for (const Step& step : ExchangeSteps(topology, 3)) peers += step.targets.size();
  EXPECT_EQ(peers, 10U);
  EXPECT_EQ(PlanOf(topology, 3, Collective::kAllReduce, 10).inlining, Inlining::kDoubling);
  EXPECT_EQ(PlanOf(topology, 3, Collective::kAllReduce, 1 << 20).algorithm, Algorithm::kRing);
  EXPECT_EQ(PlanOf(topology, 3, Collective::kReduce, 1 << 20).algorithm, Algorithm::kTree);
}

}  // namespace
}  // namespace plait
