// Remote ops, the rendezvous and partitioned calls, on two workers that each have a CPU and a GPU.

#include <gmock/gmock.h>

#include <numeric>

#include "device/suite.h"

namespace plait {
namespace {

using testing::HasSubstr;
using Stream = Accelerator::Stream;
using Floats = std::vector<float>;

const char* const kCpu = "/task:0/cpu:0";
const char* const kGpu = "/task:0/gpu:0";
const char* const kFarCpu = "/task:1/cpu:0";
const char* const kFarGpu = "/task:1/gpu:0";

// It doubles its input, and has no kernel for a CPU.
OpDefinition Twice() {
  const auto start = [](KernelContext& context) {
    const Tensor& x = context.input(0);
    const Result<const Tensor*> out = context.Allocate(0, x.dtype(), x.shape());
    if (!out.ok()) return Future<>::Ready(out.status());
    const command::Reduce sum = {x.dtype(),      ReduceOp::kSum, 1, {x.data(), x.data()},
                                 (*out)->data(), x.count()};
    return context.accelerator()->Run(Stream::kCompute, {{sum}});
  };
  return {.signature = {.name = "twice"}, .start_on_gpu = start};
}

Floats Ramp(std::size_t count, float times = 1) {
  Floats values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = times * static_cast<float>(i % 1009);
  return values;
}

template <typename Base>
class WithWorkers : public Base {
 protected:
  void Open(Accelerator* gpu) {
    opened_ = *Cluster::InProcess({{"worker", 2}}, {.ops = {Twice()}, .accelerators = {gpu}});
  }

  void TearDown() override {
    const auto give_up = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    while (opened_ && Held() > 0 && std::chrono::steady_clock::now() < give_up)
      std::this_thread::yield();
    if (opened_) EXPECT_EQ(Held(), 0);
    opened_.reset();
    Base::TearDown();
  }

  const Cluster& cluster() const { return *opened_; }

  std::uint64_t Held() const {
    std::uint64_t sum = 0;
    const auto all = cluster().Stats();
    for (const auto& [task, it] : *all) sum += it.live_tensors + it.live_bytes + it.live_steps;
    return sum;
  }

  Handle Put(const Floats& values, const char* where) const {
    return cluster().Upload(Tensor::Of(values), {where});
  }

  static Floats Get(const Handle& handle) {
    const Result<Tensor> tensor = handle.Fetch().Wait();
    EXPECT_OK(tensor.status());
    return tensor.ok() ? Read<float>(*tensor) : Floats();
  }

 private:
  std::optional<Cluster> opened_;
};

class Workers : public WithWorkers<OnAnyDevice> {
 protected:
  void SetUp() override {
    OnAnyDevice::SetUp();
    if (!IsSkipped()) Open(device);
  }
};
PLAIT_ON_EVERY_DEVICE(Workers);

TEST_P(Workers, AGpuIsUsedOnlyWhenItIsAskedForOrHoldsTheInput) {
  EXPECT_THAT(cluster().devices(), testing::Contains("/job:worker/task:1/device:GPU:0"));
  EXPECT_EQ(Put({1}, "/task:1").device(), "/job:worker/task:1/device:CPU:0");
  const Handle sum = cluster().Run("add", {Put({1}, "/device:GPU:0"), 2});
  EXPECT_EQ(sum.device(), "/job:worker/task:0/device:GPU:0");
  EXPECT_EQ(Get(sum), Floats{3});
}

TEST_P(Workers, ValuesMoveBetweenAnyTwoDevices) {
  for (const std::size_t count : {0, 3, 30'000, 1'000'003}) {
    const Floats values = Ramp(count);
    for (const char* from : {kCpu, kGpu}) {
      for (const char* to : {kCpu, kGpu, kFarCpu, kFarGpu}) {
        EXPECT_TRUE(Get(cluster().Copy(Put(values, from), {to})) == values) << count << from << to;
      }
    }
    EXPECT_TRUE(Get(cluster().Upload(CopyTo(device, Tensor::Of(values)))) == values);
  }
}

TEST_P(Workers, BuiltInOpsAgreeWithTheCpu) {
  std::vector<std::vector<Floats>> results;
  for (const char* where : {kCpu, kGpu}) {
    const auto run = [&](std::string_view op, const Operands& inputs,
                         const Attributes& attributes = {}) {
      return cluster().Run(op, inputs, attributes, {where});
    };
    const Handle x = run("reshape", {Put(Ramp(12), kFarCpu)}, {{"shape", Ints{3, 4}}});
    const Handle row = Put(Ramp(4, 3), where);
    const Handle variable = run("variable", {x});
    const Handle before = run("read", {variable});
    run("assign_add", {variable, row});
    const Handle added = run("slice", {variable}, {{"index", Ints{0, 2, 0, -1}}});
    run("assign", {variable, 7});
    results.emplace_back();
    for (const Handle& result :
         {run("add", {x, row}), run("multiply", {x, 2}), run("minimum", {x, row}),
          run("maximum", {row, x}), run("transpose", {x}),
          run("concat", {x, x}, {{"axis", std::int64_t{1}}}),
          run("fill", {row}, {{"shape", Ints{2, 4}}}), before, added, variable}) {
      results.back().push_back(Get(result));
    }
  }
  EXPECT_EQ(results[1], results[0]);
}

TEST_P(Workers, AnOpWithoutAKernelNamesItselfAndTheDevice) {
  const Handle x = Put({1, 2}, kGpu);
  EXPECT_EQ(Get(cluster().Run("twice", {x})), (Floats{2, 4}));
  EXPECT_TRUE(FailedWith(cluster().Run("tanh", {x}).Ready().Wait(), Code::kInvalidArgument,
                         {"\"tanh\" has no kernel for /job:worker/task:0/device:GPU:0"}));
  EXPECT_TRUE(FailedWith(cluster().Run("twice", {x}, {}, {kCpu}).Ready().Wait(),
                         Code::kInvalidArgument,
                         {"\"twice\" has no kernel for /job:worker/task:0/device:CPU:0"}));
  const std::vector<double> wide = {1, 2};
  EXPECT_TRUE(FailedWith(cluster().Run("add", {x, Tensor::Of(wide)}).Ready().Wait(),
                         Code::kInvalidArgument,
                         {"a cast from float32 to float64 has no kernel for", "GPU:0"}));
}

TEST_P(Workers, HostAndDeviceValuesAreFusedApart) {
  GraphBuilder graph("f", cluster());
  const Symbol x = graph.Argument({DType::kFloat32, Dims{1}});
  Terms results;
  for (int i = 0; i < 5; ++i) {
    const Symbol value = graph.Add("add", {x, i}, {}, {kCpu});
    const Symbol flag = graph.Add("less", {value, 3}, {}, {kCpu});
    const Symbol there = graph.Add("twice", {value}, {}, {kFarGpu});
    const auto scaled = [&](int by) {
      return Terms{graph.Add("multiply", {there, by}, {}, {kFarGpu})};
    };
    if (i < 3) {
      results.emplace_back(
          graph.Cond(flag, [&] { return scaled(10); }, [&] { return scaled(-1); })[0]);
    } else {
      results.emplace_back(there);
    }
  }
  const Function function = *graph.Finish(results);
  const Handle one = Put({1}, kCpu);
  const std::string plan = *cluster().Explain(function, {one});
  EXPECT_THAT(plan, HasSubstr("GPU:0, 5 fused: add"));
  EXPECT_THAT(plan, HasSubstr("GPU:0, 3 fused: less"));
  for (const bool fuse : {true, false}) {
    const Called called = cluster().Call(function, {one}, {.fuse = fuse, .collect_stats = true});
    Floats got;
    for (const Handle& result : called.results()) got.push_back(Get(result).at(0));
    EXPECT_EQ(got, (Floats{20, 40, -6, 8, 10}));
    EXPECT_EQ(called.Done().Wait()->messages, fuse ? 2 : 8);
  }
}

TEST_P(Workers, AFusedTransferLeavesAGpuWithLiveAndDeadValues) {
  GraphBuilder graph("f", cluster());
  const Symbol x = graph.Argument({DType::kFloat32, Dims{3}});
  const Symbols sides = graph.Switch(x, graph.Argument({DType::kBool, Dims{1}}));
  const auto far = [&](const Symbol& side, int by) {
    return graph.Add("multiply", {graph.Add("add", {side, 1}, {}, {kGpu}), by}, {}, {kFarGpu});
  };
  const Function function = *graph.Finish({graph.Merge({far(sides[0], 2), far(sides[1], 3)})[0]});
  for (const bool taken : {false, true}) {
    // A kernel's output is on the device, even if it is a lone bool.
    const Handle predicate =
        cluster().Run("identity", {Tensor::Of(std::span(&taken, 1))}, {}, {kGpu});
    const Operands arguments = {Put({0, 1, 2}, kGpu), predicate};
    EXPECT_THAT(*cluster().Explain(function, arguments), HasSubstr("2 fused"));
    EXPECT_EQ(Get(cluster().Call(function, arguments).results()[0]),
              taken ? (Floats{3, 6, 9}) : (Floats{2, 4, 6}));
  }
}

TEST_P(Workers, ALoopRunsAcrossCpusAndGpus) {
  GraphBuilder graph("f", cluster());
  const Symbol x = graph.Argument({DType::kFloat32, Dims{100'000}});
  const Symbols last =
      graph.While([&](const Symbols& it) { return graph.Add("less", {it[0], 10}, {}, {kFarCpu}); },
                  [&](const Symbols& it) {
                    const Symbol twice = graph.Add("twice", {it[1]}, {}, {kFarGpu});
                    return Terms{graph.Add("add", {it[0], 1}, {}, {kGpu}),
                                 graph.Add("negative", {twice}, {}, {kCpu})};
                  },
                  {0, x}, {.varying_shapes = true});
  ASSERT_OK(graph.status());
  const Called called = cluster().Call(*graph.Finish({last[1]}), {Put(Ramp(100'000), kGpu)});
  EXPECT_TRUE(Get(called.results()[0]) == Ramp(100'000, 1024));
}

TEST_P(Workers, CollectivesAmongDevicesTakeGpus) {
  for (const std::size_t count : {3, 90'000}) {
    const Handles members = {Put(Ramp(count), kGpu), Put(Ramp(count, 2), kFarGpu),
                             Put(Ramp(count, 6), kFarCpu)};
    for (const Handle& mean :
         cluster().Collect(CollectiveOp::kAllReduce, members, ReduceOp::kMean)) {
      EXPECT_TRUE(Get(mean) == Ramp(count, 3));
    }
    const Floats gathered = Get(cluster().Collect(CollectiveOp::kAllGather, members)[1]);
    EXPECT_TRUE(Floats(gathered.end() - count, gathered.end()) == Ramp(count, 6));
  }
}

TEST_P(Workers, RunningOutOfDeviceMemoryPoisonsOnlyThatOp) {
  const Handle one = Put({1}, kGpu);
  EXPECT_TRUE(
      FailedWith(cluster().Run("fill", {one}, {{"shape", std::int64_t{1} << 40}}).Ready().Wait(),
                 Code::kResourceExhausted, {device->name(), "out of memory"}));
  EXPECT_EQ(Get(cluster().Run("twice", {one})), Floats{2});
}

class WorkerFaults : public WithWorkers<OnTestDevice> {
 protected:
  void SetUp() override { Open(&test_device); }
};

TEST_F(WorkerFaults, AnyCopyOrKernelThatFailsIsTheErrorOfTheCall) {
  const Floats values = Ramp(200'000);
  GraphBuilder graph("f", cluster());
  Symbol x = graph.Argument({DType::kFloat32, Dims{200'000}});
  for (const char* where : {kGpu, kFarGpu}) x = graph.Add("twice", {x}, {}, {where});
  const Function function = *graph.Finish({graph.Add("negative", {x}, {}, {kFarCpu})});
  int commands = 0;
  for (; commands < 1000; ++commands) {
    test_device.FailAfter(commands);
    const Handle result = cluster().Call(function, {Put(values, kGpu)}).results()[0];
    const Result<Tensor> got = cluster().Copy(result, {kGpu}).Fetch().Wait();
    if (got.ok()) {
      EXPECT_FALSE(test_device.has_failed());
      EXPECT_TRUE(Read<float>(*got) == Ramp(200'000, -4));
      break;
    }
    EXPECT_TRUE(FailedWith(got.status(), Code::kInternal, {"failed on the test device"}))
        << commands;
    for (const Stream stream : {Stream::kUpload, Stream::kDownload})
      test_device.Run(stream, {}).WaitFor(Duration::max());
  }
  EXPECT_THAT(commands, testing::AllOf(testing::Gt(15), testing::Lt(1000)));
}

TEST_F(WorkerFaults, AnUpdateThatFailsLateChangesNothing) {
  const Handle one = Put({1}, kGpu);
  const Handle variable = cluster().Run("variable", {one});
  ASSERT_OK(variable.Ready().Wait());
  test_device.FailAfter(0);
  EXPECT_TRUE(FailedWith(cluster().Run("assign_add", {variable, one}).Ready().Wait(),
                         Code::kInternal, {"a kernel failed"}));
  EXPECT_EQ(Get(variable), Floats{1});
}

// The device fails the test if memory goes too soon.
TEST_F(WorkerFaults, WhatIsCancelledAndDroppedOutlivesTheStreamsThatUseIt) {
  {
    const Handle x = Put(Ramp(1 << 20), kGpu);
    ASSERT_OK(x.Ready().Wait());
    test_device.HoldOwn(true);
    const Handles busy = {cluster().Run("add", {x, x}), cluster().Copy(x, {kFarCpu}),
                          Put(Ramp(1 << 20), kFarGpu)};
    for (const Stream stream : {Stream::kCompute, Stream::kDownload, Stream::kUpload}) {
      test_device.AwaitWork(test_device.queue(stream));
    }
    for (const Handle& handle : busy) handle.Cancel();
  }
  EXPECT_EQ(Get(cluster().Run("negative", {Put({1}, kCpu)})), Floats{-1});
  EXPECT_GT(Held(), 0);
  test_device.HoldOwn(false);
}

TEST_F(WorkerFaults, ASlowDeviceSlowsTheLinkInsteadOfFillingPinnedMemory) {
  const Floats values = Ramp(16 << 20);
  test_device.HoldOwn(true);
  const Handle x = Put(values, kGpu);
  test_device.AwaitWork(test_device.queue(Stream::kUpload));
  EXPECT_FALSE(x.Ready().WaitFor(std::chrono::milliseconds(300)));
  test_device.HoldOwn(false);
  EXPECT_TRUE(Get(x) == values);
  EXPECT_LE(test_device.most_pinned_bytes(), 16 << 20);
}

TEST(WorkersWithoutGpus, AskingForOneSaysWhyThereIsNone) {
  const Cluster cluster = *Cluster::InProcess({{"worker", 1}}, {.gpus = 0});
  EXPECT_TRUE(FailedWith(cluster.Run("identity", {1}, {}, {"/device:GPU:0"}).Ready().Wait(),
                         Code::kInvalidArgument,
                         {"no device \"/device:GPU:0\"", "/job:worker/task:0", "gpus=0"}));
  EXPECT_THAT(std::string(Cluster::InProcess({{"worker", 1}}, {.gpus = 200}).status().message()),
              HasSubstr("no GPU"));
}

}  // namespace
}  // namespace plait
