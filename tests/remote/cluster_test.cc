// The C++ API, on workers that are threads.

#include "plait/cluster.h"

#include <thread>

#include "status_matchers.h"

namespace plait {
namespace {

const OpOptions kFirst = {.device = "/task:0"};
const OpOptions kSecond = {.device = "/task:1"};

class ClusterTest : public testing::Test {
 protected:
  void TearDown() override {
    ASSERT_OK(cluster.Stats().status());
    const auto give_up = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    while (Held() > 0 && std::chrono::steady_clock::now() < give_up) std::this_thread::yield();
    EXPECT_EQ(Held(), 0);
  }

  std::uint64_t Held() const {
    std::uint64_t sum = 0;
    const auto all = cluster.Stats();
    for (const auto& [task, it] : *all) {
      sum += it.live_tensors + it.live_bytes + it.live_steps + it.live_functions + it.queue_depth;
    }
    return sum;
  }

  // Gives its input once `latch` is set, or fails when it is cancelled.
  OpDefinition Gate() {
    const auto start = [this](KernelContext& context) {
      const auto promise = std::make_shared<Promise<>>();
      const Future<> future = promise->future();
      const auto once = std::make_shared<std::once_flag>();
      const auto cancel = [=] {
        std::call_once(*once, [&] { promise->Set({Code::kCancelled, "no"}); });
      };
      if (!context.cancellation().Register(cancel)) cancel();
      opened.OnReady([=, &context](const Status& /*ok*/) {
        std::call_once(*once, [&] { promise->Set(context.Forward(0, 0)); });
      });
      return future;
    };
    return {.signature = {.name = "gate"}, .start = start};
  }

  static std::int64_t Read(const Handle& handle) {
    const Result<Tensor> value = handle.Fetch().Wait();
    EXPECT_OK(value.status());
    return value.ok() ? value->elements<std::int64_t>()[0] : -1;
  }

  Promise<> latch;
  const Future<> opened = latch.future();
  Cluster cluster = *Cluster::InProcess({{"worker", 2}}, {.devices = 2, .ops = {Gate()}});
};

TEST_F(ClusterTest, AnErrorNamesTheCallersLineAndTheTask) {
  const Handle wrong = cluster.Run("floor_divide", {1, 0}, {}, kSecond);
  const std::string line = "cluster_test.cc:" + std::to_string(__LINE__ - 1);
  const Status error = cluster.Copy(wrong, kFirst).Ready().Wait();
  EXPECT_TRUE(FailedWith(error, Code::kInvalidArgument, {"floor_divide", line, "by zero"}));
  EXPECT_EQ(error.task(), "/job:worker/task:1");
}

TEST_F(ClusterTest, ACallbackMayDropHandlesAndIssueOps) {
  auto pending = std::make_shared<Handle>(cluster.Run("gate", {20}));
  Promise<Handle> next;
  const Future<Handle> issued = next.future();
  const Future<> ready = pending->Ready();
  ready.OnReady([&, held = std::move(pending)](const Status& /*ok*/) mutable {
    next.Set(cluster.Run("add", {*std::exchange(held, nullptr), 1}, {}, kSecond));
  });
  latch.Set({});
  EXPECT_EQ(Read(*issued.Wait()), 21);
}

TEST_F(ClusterTest, ACallbackMayCloseACluster) {
  const Cluster other = *Cluster::InProcess({{"worker", 1}}, {.ops = {Gate()}});
  const Handle handle = other.Run("gate", {1});
  Promise<> closing;
  const Future<> closed = closing.future();
  handle.Ready().OnReady([&](const Status& /*ok*/) {
    other.Close();
    closing.Set({});
  });
  latch.Set({});
  EXPECT_OK(closed.Wait());
  other.Close();
  EXPECT_TRUE(FailedWith(handle.Fetch().Wait().status(), Code::kFailedPrecondition, {"closed"}));
}

TEST_F(ClusterTest, RepliesDeadlinesAndCancellationsRaceFromManyThreads) {
  latch.Set({});
  const auto race = [&] {
    for (int i = 0; i < 500; ++i) {
      const Handle x =
          cluster.Run("gate", {i}, {}, {"/task:0", std::chrono::microseconds(1 + 4 * i)});
      const Handle y = cluster.Copy(x, kSecond);
      const Future<Tensor> value = y.Fetch();
      if (i % 3 == 0) (i % 2 == 0 ? x : y).Cancel();
      const Result<Tensor> outcome = value.Wait();
      const Code code = outcome.status().code();
      ASSERT_TRUE(outcome.ok() ? outcome->elements<std::int64_t>()[0] == i && x.Ready().Wait().ok()
                               : code == Code::kCancelled || code == Code::kDeadlineExceeded);
      ASSERT_FALSE(outcome.status().derived());
    }
  };
  const std::jthread first(race);
  const std::jthread second(race);
}

TEST_F(ClusterTest, AFailedCallFreesItsOwnVariablesAndWhatWasSentButNeverReceived) {
  GraphBuilder graph("failing", cluster);
  const NodeOptions far = {"/task:1/device:CPU:1"};
  const Symbol big = graph.Add("fill", {1}, {{"shape", 100'000}}, {"/task:0"});
  const Symbol own = graph.Add("variable", {big}, {}, far);
  graph.Add("assign_add", {own, graph.Add("gate", {1}, {}, far)});
  const Symbol failing = graph.Add("gather", {big, graph.Argument({DType::kInt64, Dims()})});
  const Function function = *graph.Finish({graph.Add("sum", {own}), failing});

  const Called failed = cluster.Call(function, {100'000});
  EXPECT_TRUE(FailedWith(failed.Done().Wait().status(), Code::kInvalidArgument,
                         {"gather#", "out of range"}));
  EXPECT_FALSE(failed.results()[0].Ready().Wait().ok());
  latch.Set({});
  EXPECT_EQ(Read(cluster.Call(function, {5}).results()[0]), 200'000);
}

TEST_F(ClusterTest, EveryEarlyExitOfACallEndsOnce) {
  GraphBuilder graph("f");
  const Spec variable = {DType::kInt64, Dims(), true};
  const Symbol a = graph.Argument(variable);
  const Function function = *graph.Finish({graph.Add("add", {a, graph.Argument(variable)})});
  const Handle v = cluster.Run("variable", {1});
  const Handle w = cluster.Run("variable", {2}, {}, kSecond);
  const auto error = [&](const Operands& arguments, const FunctionOptions& options = {}) {
    return cluster.Call(function, arguments, options).Done().Wait().status();
  };
  EXPECT_TRUE(FailedWith(error({v}), Code::kInvalidArgument, {"takes 2 arguments"}));
  EXPECT_TRUE(FailedWith(error({v, 2}), Code::kInvalidArgument, {"argument 1 must be a variable"}));
  EXPECT_TRUE(FailedWith(error({v, v}), Code::kInvalidArgument, {"the same variable"}));
  EXPECT_TRUE(FailedWith(error({v, w}, {.device = "nowhere"}), Code::kInvalidArgument,
                         {"not a device name"}));
  EXPECT_TRUE(
      FailedWith(error({v, w}, {.device = "/task:9"}), Code::kInvalidArgument, {"no device"}));
  EXPECT_EQ(Read(cluster.Call(function, {v, w}).results()[0]), 3);
  EXPECT_OK(cluster.Call(*GraphBuilder("empty").Finish({}), {}).Done().Wait().status());
}

TEST_F(ClusterTest, ControlEdgesCarryDeadnessEachInItsOwnSlot) {
  for (const bool fuse : {false, true}) {
    GraphBuilder graph("gated");
    const Symbol predicate = graph.Argument({DType::kBool, Dims()});
    const Symbols sides = graph.Switch(graph.Add("identity", {1}, {}, {"/task:0"}), predicate);
    Terms results;
    for (const int side : {0, 1, 1}) {
      const Symbol gated = graph.Add("identity", {side}, {}, {"/task:1"});
      graph.After(graph.Add("identity", {sides[side]}), gated);
      results.emplace_back(gated);
    }
    const Function function = *graph.Finish(results);
    for (const bool taken : {false, true}) {
      const Called called = cluster.Call(function, {taken}, {.fuse = fuse, .collect_stats = true});
      EXPECT_EQ(called.Done().Wait()->messages, fuse ? 1 : 3);
      EXPECT_EQ(Read(called.results()[taken ? 2 : 0]), taken ? 1 : 0);
      EXPECT_TRUE(FailedWith(called.results()[taken ? 0 : 2].Ready().Wait(), Code::kInvalidArgument,
                             {"is dead"}));
    }
  }
}

TEST_F(ClusterTest, AnInvariantThatComesLateReachesIterationsThatHaveBegun) {
  GraphBuilder graph("late", cluster);
  const Symbol late = graph.Add("gate", {5}, {}, {"/task:1"});
  const Symbol zero = graph.Add("identity", {0}, {}, {"/task:0"});
  const Symbols last = graph.While(
      [&](const Symbols& values) { return graph.Add("less", {values[0], 30}); },
      [&](const Symbols& values) {
        return Terms{graph.Add("add", {values[0], 1}), graph.Add("add", {values[1], late})};
      },
      {zero, zero}, {.varying_shapes = true});
  const Handle sum = cluster.Call(*graph.Finish({last[1]}), {}).results()[0];
  ASSERT_OK(cluster.Stats().status());
  latch.Set({});
  EXPECT_EQ(Read(sum), 150);
}

TEST_F(ClusterTest, AChainReusesOneBufferButNeverOneThatIsHeld) {
  const Cluster tight = *Cluster::InProcess({{"worker", 1}}, {.memory_limit = 2'000'000});
  const Handle x = tight.Run("fill", {1}, {{"shape", 100'000}});
  GraphBuilder graph("chain");
  Symbol y = graph.Argument(x.spec());
  for (int i = 0; i < 10; ++i) y = graph.Add("multiply", {y, 2});
  EXPECT_EQ(Read(tight.Call(*graph.Finish({y}), {x}).results()[0]), 1024);
  EXPECT_EQ(Read(x), 1);
}

TEST_F(ClusterTest, AMillionNodesOrOpsInAChainNeedNoDeepStack) {
  GraphBuilder graph("chain");
  Symbol y = graph.Argument({DType::kInt64, Dims()});
  for (int i = 0; i < 1'000'000; ++i) y = graph.Add("add", {y, 1});
  EXPECT_EQ(Read(cluster.Call(*graph.Finish({y}), {0}).results()[0]), 1'000'000);

  const Handle first = cluster.Run("gate", {0});
  Handle last = first;
  for (int i = 0; i < 60'000; ++i) last = cluster.Run("add", {last, 1});
  first.Cancel();
  EXPECT_TRUE(FailedWith(last.Ready().Wait(), Code::kCancelled, {"gate on"}));
}

}  // namespace
}  // namespace plait
