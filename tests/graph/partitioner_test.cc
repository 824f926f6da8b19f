#include "graph/partitioner.h"

#include <algorithm>

#include "graph/placement.h"
#include "remote/client/instance.h"
#include "status_matchers.h"

namespace plait::graph {
namespace {

constexpr const char* kA = "/task:0";
constexpr const char* kB = "/task:1";
constexpr const char* kC = "/task:2";

class PartitionerTest : public testing::Test {
 protected:
  PartitionerTest() {
    for (int task = 0; task < 3; ++task) {
      const DeviceName name = {"worker", task, "CPU", 0};
      directory.devices.push_back({name, name.ToString(), task, 0});
    }
  }

  Symbol Source(const char* device, std::int64_t length = 4) {
    return graph.Add("random_normal", {}, {{"shape", length}}, {device});
  }
  Symbol On(const char* device, const Symbol& x) {
    return graph.Add("negative", {x}, {}, {device});
  }

  Result<Plan> Planned(const Terms& results, const std::vector<int>& arguments = {}) {
    PLAIT_TRY(const Function function, graph.Finish(results));
    return eager::PlanFor(*function.impl()->draft, directory, arguments, {}, true);
  }

  // How many values each transfer has, in rising order.
  std::vector<std::size_t> Groups(const Terms& results) {
    const Result<Plan> plan = Planned(results);
    EXPECT_OK(plan.status());
    std::vector<std::size_t> sizes;
    if (!plan.ok()) return sizes;
    for (const Transfer& transfer : plan->transfers) sizes.push_back(transfer.edges.size());
    std::ranges::sort(sizes);
    return sizes;
  }

  Directory directory;
  GraphBuilder graph{"f"};
};

using Sizes = std::vector<std::size_t>;

TEST_F(PartitionerTest, AValueCrossesOnceForEachDestinationAndOnlyIfNeeded) {
  const Symbol x = Source(kA);
  On(kB, Source(kC));
  EXPECT_EQ(Groups({On(kB, x), On(kB, x), On(kC, x)}), (Sizes{1, 1}));
}

TEST_F(PartitionerTest, ValuesFuseHoweverTheirConsumersAreChained) {
  Symbol sum = Source(kB);
  for (int i = 0; i < 1500; ++i) sum = graph.Add("add", {sum, Source(kA)}, {}, {kB});
  EXPECT_EQ(Groups({sum}), (Sizes{500, 1000}));
}

TEST_F(PartitionerTest, AQuestionIsNotFusedWithWhatFollowsItsAnswer) {
  const Symbol answer = On(kB, Source(kA));
  EXPECT_EQ(Groups({On(kB, On(kA, answer))}), (Sizes{1, 1, 1}));
}

// Either pair could be fused by itself, but together they would wait for each other.
TEST_F(PartitionerTest, CrossedPairsAreNotBothFused) {
  const Symbol c = On(kB, Source(kA));
  const Symbol b = On(kA, Source(kB));
  EXPECT_GE(Groups({On(kA, c), On(kB, b)}).size(), 3);
}

TEST_F(PartitionerTest, AMembersOutputIsNotFusedWithAnothersInput) {
  const Symbols sums = graph.Collect(CollectiveOp::kAllReduce, {Source(kA), On(kB, Source(kA))});
  EXPECT_EQ(Groups({On(kB, sums[0]), sums[1]}), (Sizes{1, 1}));
}

TEST_F(PartitionerTest, WhatEntersALoopIsNotFusedWithWhatLeavesIt) {
  const Symbol step = On(kB, Source(kA, 1));
  const Symbols last =
      graph.While([&](const Symbols& values) { return graph.Add("less", {values[1], 9}); },
                  [&](const Symbols& values) {
                    return Terms{values[0], graph.Add("add", {values[1], step}, {}, {kB})};
                  },
                  {Source(kA), Source(kB, 1)});
  const Sizes sizes = Groups({On(kB, last[0])});
  EXPECT_EQ(sizes.back(), 1);
}

// The predicate goes by itself, and so does a value that could run ahead of the others.
TEST_F(PartitionerTest, ValuesThatCrossInEachIterationFuse) {
  Terms initial = {Source(kA, 1)};
  for (int i = 0; i < 200; ++i) initial.emplace_back(Source(kA));
  const Symbols last =
      graph.While([&](const Symbols& values) { return graph.Add("less", {values[0], 9}); },
                  [&](const Symbols& values) {
                    Terms next = {graph.Add("add", {values[0], 1})};
                    const Symbol count = On(kB, values[0]);
                    for (const Symbol& value : std::span(values).subspan(1))
                      next.emplace_back(On(kA, graph.Add("add", {value, count}, {}, {kB})));
                    return next;
                  },
                  initial);
  EXPECT_EQ(Groups(Terms(last.begin(), last.end())), (Sizes{1, 1, 200, 200}));
}

TEST_F(PartitionerTest, ACheapValueDoesNotWaitBehindASlowOrALargeOne) {
  const Symbol slow = graph.Add("sum", {Source(kA, 10'000'000)});
  const Symbol slower = graph.Add("sum", {Source(kA, 10'000'000)});
  EXPECT_EQ(Groups({On(kB, Source(kA)), On(kB, slow), On(kB, Source(kA, 50'000)),
                    On(kB, Source(kA)), On(kB, Source(kA)), On(kB, slower), On(kB, On(kA, slow))}),
            (Sizes{1, 1, 2, 3}));
}

TEST_F(PartitionerTest, AValueDoesNotWaitForSlowerWorkThatBeganEarlier) {
  const Symbol slowest = graph.Add("sum", {Source(kA, 100'000'000)});
  const Symbol slow = graph.Add("sum", {On(kA, On(kA, Source(kA, 100'000)))});
  EXPECT_EQ(Groups({On(kB, graph.Add("add", {slowest, slow})), On(kB, On(kA, slow))}),
            (Sizes{1, 1}));
}

TEST_F(PartitionerTest, ABuilderThatHasFailedGivesAsManyValuesAsItWouldHave) {
  const auto two = [] { return Terms{1, 2}; };
  EXPECT_EQ(graph.Cond(1.5, two, two).size(), 2);
  EXPECT_EQ(graph.Cond(true, two, two).size(), 2);
  EXPECT_TRUE(FailedWith(graph.status(), Code::kInvalidArgument, {"must be one bool"}));
}

TEST_F(PartitionerTest, ACycleIsNamed) {
  const Symbol first = Source(kA);
  const Symbol second = On(kA, first);
  const Symbol after = On(kA, second);
  graph.After(second, first);
  EXPECT_TRUE(FailedWith(Planned({after}).status(), Code::kInvalidArgument,
                         {"function \"f\"", "cycle of 2 nodes", "random_normal#0 (", "negative#1 (",
                          "partitioner_test.cc"}));
}

TEST_F(PartitionerTest, ColocationIsTransitiveAndAConflictNamesBothEnds) {
  const Symbol variable = graph.Argument({DType::kFloat32, Dims(), true});
  const Symbol read = graph.Add("read", {variable}, {}, {kB});
  const Symbol near = graph.Add("exp", {1.0}, {}, {.beside = read});
  const Symbol far = graph.Add("log", {near}, {}, {kC, near});
  EXPECT_TRUE(
      FailedWith(Planned({far}, {0}).status(), Code::kInvalidArgument,
                 {"argument#0", "log#", "must share a device", "/job:worker/task:0", "/task:2"}));
}

TEST_F(PartitionerTest, ALoopThatSpansDevicesNeedsItsPredicate) {
  const Symbols last =
      graph.While([&](const Symbols& values) { return graph.Add("less", {values[0], 9}); },
                  [&](const Symbols& values) { return Terms{On(kB, On(kA, values[0]))}; }, {0});
  Draft draft = *graph.Finish({last[0]})->impl()->draft;
  std::ranges::find(draft.graph.nodes, Kind::kPredicate, &Node::kind)->kind = Kind::kPass;
  EXPECT_TRUE(FailedWith(eager::PlanFor(draft, directory, {}, {}, true).status(),
                         Code::kInvalidArgument, {"needs one predicate, but has 0"}));
}

TEST_F(PartitionerTest, TooManyNodesAreRefusedBeforeTheyAreMade) {
  GraphBuilder inner("inner");
  Symbol x = inner.Argument({});
  for (int i = 0; i < 1000; ++i) x = inner.Add("negative", {x});
  Draft huge = *inner.Finish({x})->impl()->draft;
  huge.graph.nodes.resize(kMostNodes / 2 + 1);
  graph.Call(Function(std::make_shared<Function::Impl>(std::move(huge))), {1.0});
  EXPECT_TRUE(
      FailedWith(graph.status(), Code::kInvalidArgument, {"more nodes than the limit of 2097152"}));
}

}  // namespace
}  // namespace plait::graph
