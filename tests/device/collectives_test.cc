// Groups whose tensors are on a device.

#include <barrier>
#include <cstring>

#include "collective/algorithms/planner.h"
#include "collective/job.h"
#include "device/suite.h"

namespace plait {
namespace {

using Stream = Accelerator::Stream;
using Call = std::function<Status(const Group&, const Tensor& input, const Tensor& output)>;

// All pairs and doubling, over each kind of link.
const std::vector<Layout> kLayouts = {{{1}}, {{1, 1}}, {{1, 1, 1}, "tcp"}, {{2, 3}}, {{5, 4}}};

class Collectives : public OnAnyDevice {
 protected:
  // Makes the call in host memory, on the device, and with only the odd ranks there.
  void ExpectAlike(const Group& group, DType dtype, std::size_t inputs, std::size_t outputs,
                   const Call& call) {
    std::vector<std::pair<Bytes, Bytes>> outcomes;
    for (const bool there : {false, true, group.rank() % 2 == 1}) {
      const Tensor input = RandomTensor(there ? device : nullptr, dtype, inputs, group.rank());
      const Tensor output = RandomTensor(there ? device : nullptr, dtype, outputs, 99);
      ASSERT_OK(call(group, input, output));
      outcomes.emplace_back(Read(input), Read(output));
      EXPECT_TRUE(outcomes.back() == outcomes[0])
          << "run " << outcomes.size() << " on rank " << group.rank() << " of " << group.size()
          << ", with " << inputs << " " << Name(dtype);
    }
  }
};
PLAIT_ON_EVERY_DEVICE(Collectives);

TEST_P(Collectives, EveryAllReduceGivesTheHostsBits) {
  std::vector<CallOptions> ways = {{}, {.subdivision_offsets = {0, -1, 1}}};
  for (const Algorithm it : AlgorithmsFor(Collective::kAllReduce))
    ways.push_back({.algorithm = it});
  for (const Layout& layout : kLayouts) {
    RunJob(layout, [&](const Group& world) {
      for (const CallOptions& options : ways) {
        SCOPED_TRACE(Name(options.algorithm));
        const auto mean = [&](const Group& group, const Tensor& x, const Tensor& out) {
          return group.AllReduce(x, out.count() > 0 ? out : x, ReduceOp::kMean, options);
        };
        for (const std::size_t count : {0, 1, 1031})
          ExpectAlike(world, DType::kFloat32, count, 0, mean);
        ExpectAlike(world, DType::kBFloat16, 1031, 1031, mean);
        ExpectAlike(world, DType::kInt8, 40009, 0, mean);
      }
    });
  }
}

// Every lane has more pieces than its window.
TEST_P(Collectives, LargeCallsArePipelined) {
  constexpr std::size_t kCount = 1'900'003;
  RunJob({{1, 2}}, [&](const Group& world) {
    for (const Algorithm algorithm :
         {Algorithm::kRing, Algorithm::kDirect, Algorithm::kRecursiveDoubling}) {
      ExpectAlike(
          world, DType::kInt32, kCount, 0, [&](const Group& group, const Tensor& x, const Tensor&) {
            return group.AllReduceAsync(x, ReduceOp::kMean, {.algorithm = algorithm}).Wait();
          });
    }
    ExpectAlike(
        world, DType::kInt32, kCount, 0,
        [](const Group& group, const Tensor& x, const Tensor&) { return group.Reduce(x, 1); });
  });
}

TEST_P(Collectives, EveryOtherCallGivesTheHostsBits) {
  for (const Layout& layout : kLayouts) {
    RunJob(layout, [&](const Group& world) {
      const int root = world.size() / 2;
      for (const std::size_t part : {3, world.size() < 5 ? 70001 : 9001}) {
        const std::size_t whole = part * world.size();
        const auto expect = [&](std::size_t inputs, std::size_t outputs, auto call) {
          ExpectAlike(
              world, DType::kFloat32, inputs, outputs,
              [&](const Group&, const Tensor& in, const Tensor& out) { return call(in, out); });
        };
        for (const Algorithm it : {Algorithm::kAuto, Algorithm::kTree}) {
          expect(part, 0, [&](const auto& in, const auto&) {
            return world.Broadcast(in, root, {.algorithm = it});
          });
          expect(part, 0, [&](const auto& in, const auto&) {
            return world.Reduce(in, root, ReduceOp::kMax, {.algorithm = it});
          });
        }
        for (const Algorithm it : {Algorithm::kAuto, Algorithm::kRing}) {
          expect(part, whole, [&](const auto& in, const auto& out) {
            return world.AllGather(in, out, {.algorithm = it});
          });
          expect(whole, part, [&](const auto& in, const auto& out) {
            return world.ReduceScatter(in, out, ReduceOp::kSum, {.algorithm = it});
          });
        }
        expect(part, whole,
               [&](const auto& in, const auto& out) { return world.Gather(in, out, root); });
        expect(whole, part,
               [&](const auto& in, const auto& out) { return world.Scatter(in, out, root); });
        expect(whole, whole,
               [&](const auto& in, const auto& out) { return world.AllToAll(in, out); });
        expect(whole, 0, [&](const auto& in, const auto&) { return world.AllToAll(in, in); });
      }
    });
  }
}

TEST_P(Collectives, StridedAndMisalignedTensorsAreWrittenOnlyWhereTheyAre) {
  RunJob({{1, 1}}, [&](const Group& world) {
    ExpectAlike(
        world, DType::kUInt8, 4000, 4000,
        [](const Group& group, const Tensor& in, const Tensor& out) {
          PLAIT_RETURN_IF_ERROR(group.AllReduce(ViewOf(in, 0, DType::kInt32, {10, 20}, {4, 80})));
          return group.AllGather(ViewOf(in, 1, DType::kInt64, {50}),
                                 ViewOf(out, 8, DType::kInt64, {100}, {24}));
        });
  });
}

TEST_P(Collectives, SmallSendsAreBufferedAndLargeOnesFollow) {
  RunJob({{1, 1}}, [&](const Group& world) {
    const int other = 1 - world.rank();
    ExpectAlike(world, DType::kInt16, 1000, 1500,
                [&](const Group& group, const Tensor& in, const Tensor& out) {
                  PLAIT_RETURN_IF_ERROR(group.Send(in, other));
                  return group.Recv(out, other, 0, {.compare_bytes_only = true}).status();
                });
    ExpectAlike(world, DType::kInt16, 500'001, 500'001,
                [&](const Group& group, const Tensor& in, const Tensor& out) {
                  const Future<> sent = group.SendAsync(in, other);
                  return Combine(std::array{group.Recv(out, kAnySource).status(), sent.Wait()});
                });
  });
}

TEST_P(Collectives, ACallFollowsWhatIsOnTheCallersStream) {
  constexpr std::size_t kCount = 1 << 18;
  constexpr int kAdditions = 100;
  RunJob({{1, 1}}, [&](const Group& world) {
    const std::vector<int> ones(kCount, 1);
    const Tensor one = CopyTo(device, Tensor::Of(ones));
    Tensor x = CopyTo(device, one);
    Batch batch = {{command::Launch{[&](void* stream) {
      x.set_accelerator(device, stream);
      return Status();
    }}}};
    batch.commands.resize(
        1 + kAdditions,
        command::Reduce{x.dtype(), ReduceOp::kSum, 1, {x.data(), one.data()}, x.data(), kCount});
    const Future<> added = device->Run(Stream::kCompute, std::move(batch));
    EXPECT_OK(world.AllReduce(x));
    EXPECT_OK(added.Wait());
    EXPECT_TRUE(Read<int>(x) == std::vector<int>(kCount, 2 * (1 + kAdditions)));
  });
}

TEST_P(Collectives, MistakesAreNamedAsOnTheHost) {
  RunJob({{1, 1}}, [&](const Group& world) {
    const Tensor there = RandomTensor(device, DType::kInt32, 4, 1);
    EXPECT_TRUE(FailedWith(world.AllReduce(there, CopyTo(nullptr, there)), Code::kInvalidArgument,
                           {device->name(), "the output is in host memory"}));
    EXPECT_TRUE(
        FailedWith(world.AllReduce(RandomTensor(device, DType::kInt32, 4 + world.rank(), 1)),
                   Code::kMismatch, {"4 int32", "5 int32"}));
  });
}

// In these, only rank 1 is on the device.
class DeviceFaults : public OnTestDevice {
 protected:
  Tensor TensorOf(const Group& group, std::size_t count) {
    const std::vector<int> values = PatternOf(group.rank(), count);
    return CopyTo(group.rank() == 1 ? &test_device : nullptr, Tensor::Of(values));
  }
};

TEST_F(DeviceFaults, AnyCopyOrKernelThatFailsAbortsTheRing) {
  constexpr std::size_t kCount = 300'000;
  std::barrier ready(3);
  std::atomic<int> failures{0};
  RunJob({{1, 1, 1}}, [&](const Group& world) {
    for (int commands = 0; commands < 1000; ++commands) {
      const Tensor x = TensorOf(world, kCount);
      if (world.rank() == 1) test_device.FailAfter(commands);
      const CallOptions options = {.key = std::to_string(commands), .algorithm = Algorithm::kRing};
      const Status status = world.AllReduce(x, ReduceOp::kMean, options);
      ready.arrive_and_wait();
      const bool failed = test_device.has_failed();
      ready.arrive_and_wait();
      if (world.rank() == 1) test_device.FailAfter({});
      // Another rank may have had all that it needs, and then has the right result.
      if (failed && (world.rank() == 1 || !status.ok())) {
        EXPECT_TRUE(
            FailedWith(status, Code::kInternal, {"on rank 1, a ", "failed on the test device"}));
        EXPECT_EQ(RanksOf(status), std::vector{1});
        ++failures;
        continue;
      }
      std::vector<int> means = SumOfPatterns(3, kCount);
      for (int& mean : means) mean /= 3;
      EXPECT_OK(status);
      EXPECT_TRUE(Read<int>(x) == means);
      if (!failed) break;
    }
  });
  EXPECT_GT(failures, 30);
}

TEST_F(DeviceFaults, AnAbortedCallEndsOnlyWhenTheDeviceHasLetGo) {
  RunJob({{1, 1}}, [&](const Group& world) {
    std::optional<Tensor> x = TensorOf(world, 1 << 20);
    if (world.rank() == 1) test_device.HoldOwn(true);
    const Future<> done = world.AllReduceAsync(*x, ReduceOp::kMean);
    x.reset();
    if (world.rank() == 1) {
      test_device.AwaitWork(test_device.queue(Stream::kDownload));
      done.Cancel();
      EXPECT_FALSE(done.WaitFor(std::chrono::milliseconds(50)));
      test_device.HoldOwn(false);
    }
    EXPECT_TRUE(FailedWith(done.Wait(), Code::kCancelled, {"rank 1 cancelled"}));
  });
}

TEST_F(DeviceFaults, AStuckStreamHoldsUpOnlyItsOwnCallAndIsNamed) {
  TestDevice::Queue* stuck = test_device.NewQueue();
  test_device.Hold(stuck, true);
  RunJob({{1, 1}}, [&](const Group& world) {
    Tensor x = TensorOf(world, 10);
    x.set_accelerator(x.accelerator(), stuck);
    CallOptions options = {.key = "stuck"};
    if (world.rank() == 1) options.timeout = std::chrono::seconds(1);
    EXPECT_OK(world.Barrier());
    const Future<> late = world.AllReduceAsync(x, ReduceOp::kSum, options);
    const Tensor y = TensorOf(world, 10);
    EXPECT_OK(world.AllReduce(y));
    EXPECT_EQ(Read<int>(y), SumOfPatterns(2, 10));
    EXPECT_TRUE(FailedWith(late.Wait(), Code::kDeadlineExceeded,
                           {"the device of rank 1 has not finished"}));
    EXPECT_OK(world.Barrier());
  });
  test_device.Hold(stuck, false);
}

TEST_F(DeviceFaults, RunningOutOfMemoryInACallIsNamedEverywhere) {
  RunJob({{1, 1}}, [&](const Group& world) {
    const Tensor x = TensorOf(world, 1 << 20);
    if (world.rank() == 1) test_device.set_capacity(x.bytes());
    EXPECT_TRUE(FailedWith(world.AllReduce(x), Code::kResourceExhausted,
                           {"on rank 1, the test device is out of memory"}));
  });
}

TEST_F(DeviceFaults, PinnedMemoryDoesNotGrowWithTheTensor) {
  RunJob({{1, 1}},
         [&](const Group& world) { EXPECT_OK(world.AllReduce(TensorOf(world, 16 << 20))); });
  EXPECT_LE(test_device.most_pinned_bytes(), 8 << 20);
}

}  // namespace
}  // namespace plait
