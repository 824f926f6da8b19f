// Each command gives what the host computes.

#include <gtest/gtest-spi.h>

#include <numeric>

#include "device/suite.h"
#include "tensor/reduce.h"
#include "tensor/strided.h"

namespace plait {
namespace {

using Stream = Accelerator::Stream;

class Commands : public OnAnyDevice {
 protected:
  Status Run(Command command) {
    return device->Run(Stream::kCompute, {{std::move(command)}}).Wait();
  }

  // The first operand is also the output.
  void ExpectTheHostsBits(Reduction reduction, int sources, std::size_t count,
                          std::size_t skipped) {
    const std::size_t offset = skipped * SizeOf(reduction.dtype);
    std::array<std::vector<Tensor>, 2> tensors;
    std::array<std::vector<const std::byte*>, 2> operands;
    for (int side = 0; side < 2; ++side) {
      for (int i = 0; i < sources; ++i) {
        tensors[side].push_back(
            RandomTensor(side == 0 ? nullptr : device, reduction.dtype, count + 3, i));
        operands[side].push_back(tensors[side].back().data() + offset);
      }
    }
    Reduce(reduction, operands[0], tensors[0][0].data() + offset, count);
    ASSERT_OK(Run(command::Reduce{reduction.dtype, reduction.op, reduction.divisor, operands[1],
                                  tensors[1][0].data() + offset, count}));
    EXPECT_TRUE(Read(tensors[1][0]) == Read(tensors[0][0]))
        << Name(reduction.op) << " of " << sources << " x " << count << " " << Name(reduction.dtype)
        << ", after " << skipped;
  }
};
PLAIT_ON_EVERY_DEVICE(Commands);

// Random bits have NaNs, infinities, denormals and overflows among them.
TEST_P(Commands, EveryReductionGivesTheHostsBits) {
  for (int type = 1; type < kDTypeCount; ++type) {
    for (int number = 0; number < kReduceOpCount; ++number) {
      const auto dtype = static_cast<DType>(type);
      const auto op = static_cast<ReduceOp>(number);
      if (!Supports(dtype, op)) continue;
      const bool mean = op == ReduceOp::kMean;
      ExpectTheHostsBits({dtype, op, mean ? 2 : 1}, 2, 20011, 0);
      ExpectTheHostsBits({dtype, op, mean ? 300 : 1}, 5, 1031, 1);
      ExpectTheHostsBits({dtype, op}, 1, 17, 0);
      ExpectTheHostsBits({dtype, op}, 2, 0, 0);
    }
  }
  ExpectTheHostsBits({DType::kFloat16, ReduceOp::kMean, 256}, 256, 100, 0);
}

TEST_P(Commands, ConversionsGiveTheHostsBits) {
  constexpr std::size_t kCount = 1 << 16;
  std::vector<std::uint16_t> every_half(2 * kCount);
  std::iota(every_half.begin(), every_half.end(), 0);
  for (int type = 1; type < kDTypeCount; ++type) {
    const auto narrow = static_cast<DType>(type);
    if (Widened(narrow) == narrow) continue;
    for (const bool widens : {true, false}) {
      const Tensor from =
          widens ? Tensor::Of(every_half) : RandomTensor(nullptr, Widened(narrow), kCount, 1);
      const Tensor expected = RandomTensor(nullptr, widens ? Widened(narrow) : narrow, kCount, 2);
      const Tensor there = CopyTo(device, from);
      const Tensor got = CopyTo(device, expected);
      (widens ? Widen : Narrow)(narrow, from.data(), expected.data(), kCount);
      ASSERT_OK(Run(command::Convert{narrow, widens, got.data(), there.data(), kCount}));
      EXPECT_TRUE(Read(got) == Read(expected))
          << Name(narrow) << (widens ? " widened" : " narrowed");
    }
  }
}

TEST_P(Commands, RepackingFollowsAnyStridesAndAlignment) {
  struct Case {
    std::size_t offset;
    DType dtype;
    Dims shape;
    Dims strides;
  };
  const std::vector<Case> cases = {{0, DType::kFloat32, {7, 5}, {4, 28}},
                                   {0, DType::kFloat32, {3, 8}, {64, 4}},
                                   {1, DType::kFloat64, {11}, {}},
                                   {402, DType::kInt16, {4, 1, 9}, {-100, 7, 6}},
                                   {8, DType::kComplex128, {2, 3, 2}, {16, 200, 64}},
                                   {3, DType::kInt32, {5}, {9}},
                                   {4, DType::kInt32, {}, {}}};
  for (const auto& [offset, dtype, shape, strides] : cases) {
    for (const bool packs : {true, false}) {
      std::array<std::pair<Bytes, Bytes>, 2> outcomes;
      for (Accelerator* where : {device, static_cast<Accelerator*>(nullptr)}) {
        const Tensor whole = RandomTensor(where, DType::kUInt8, 1000, 1);
        const Tensor packed = RandomTensor(where, DType::kUInt8, 1000, 2);
        const command::Repack repack = {ViewOf(whole, offset, dtype, shape, strides), packs,
                                        packed.data()};
        if (where == nullptr) TestDevice::ComputeOnHost(repack);
        if (where != nullptr) ASSERT_OK(Run(repack));
        outcomes.at(where == nullptr ? 0 : 1) = {Read(whole), Read(packed)};
      }
      EXPECT_TRUE(outcomes[0] == outcomes[1]) << shape.ToString() << " by " << strides.ToString();
    }
  }
}

TEST_P(Commands, CopiesCrossBetweenAnyMemories) {
  for (const std::size_t count : {0, 1, (1 << 20) + 1, 7 << 20}) {
    const Bytes bytes = RandomBytes(count, 1);
    EXPECT_TRUE(Read(CopyTo(device, CopyTo(device, Tensor::Of(bytes)))) == bytes) << count;
  }
  const Tensor four = RandomTensor(device, DType::kInt8, 4, 1);
  EXPECT_TRUE(FailedWith(CopyAsync(four, RandomTensor(device, DType::kInt8, 5, 1)).Wait(),
                         Code::kInvalidArgument, {"4 bytes", "of 5"}));
}

TEST_P(Commands, ABadCommandIsRefusedAndTheDeviceGoesOn) {
  const Tensor x = RandomTensor(device, DType::kFloat32, 8, 1);
  const auto reduce = [&](ReduceOp op, std::size_t sources, std::size_t offset) {
    return Run(command::Reduce{x.dtype(), op, 1, {sources, x.data() + offset}, x.data(), 1});
  };
  EXPECT_TRUE(
      FailedWith(reduce(ReduceOp::kBitOr, 2, 0), Code::kInvalidArgument, {"bor", "float32"}));
  EXPECT_TRUE(FailedWith(reduce(ReduceOp::kSum, 257, 0), Code::kInvalidArgument, {"256"}));
  EXPECT_TRUE(FailedWith(reduce(ReduceOp::kSum, 2, 2), Code::kInvalidArgument, {"aligned"}));
  EXPECT_OK(reduce(ReduceOp::kSum, 2, 0));
}

TEST_P(Commands, RunningOutOfMemoryIsAnErrorAndTheDeviceGoesOn) {
  EXPECT_TRUE(FailedWith(device->Empty(DType::kUInt8, {std::int64_t{1} << 42}).status(),
                         Code::kResourceExhausted,
                         {device->name(), "out of memory", "4398046511104"}));
  EXPECT_EQ(Read(RandomTensor(device, DType::kUInt8, 3, 1)), RandomBytes(3, 1));
}

TEST(Gpus, AnAllocationThatFailsHasTheFrameworksCacheEmptiedAndIsTriedAgain) {
  const Result<Accelerator*> gpu = OpenGpu(0);
  if (!gpu.ok()) GTEST_SKIP() << gpu.status().message();
  static std::vector<std::shared_ptr<void>> cache;
  constexpr std::size_t kBlock = std::size_t{1} << 28;
  for (auto block = (*gpu)->Allocate(kBlock); block.ok(); block = (*gpu)->Allocate(kBlock))
    cache.push_back(*block);
  ASSERT_FALSE(cache.empty());
  OnGpuShortage([] { cache.clear(); });
  EXPECT_OK((*gpu)->Allocate(kBlock).status());
  OnGpuShortage(nullptr);
  EXPECT_TRUE(std::exchange(cache, {}).empty());
}

TEST(Gpus, OneThatIsMissingIsAnErrorThatSaysWhy) {
  const Result<int> count = CountGpus();
  if (count.ok()) {
    EXPECT_TRUE(FailedWith(OpenGpu(*count).status(), Code::kInvalidArgument, {"there is no GPU"}));
  } else {
    EXPECT_TRUE(
        FailedWith(OpenGpu(0).status(), Code::kFailedPrecondition, {"no GPU can be used: "}));
  }
}

using TestDeviceDeathTest = OnTestDevice;

TEST_F(TestDeviceDeathTest, TheHostCannotReadItsMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Tensor x = *test_device.Empty(DType::kInt32, {1});
  EXPECT_DEATH(std::cout << *reinterpret_cast<volatile int*>(x.data()), "");
}

TEST_F(OnTestDevice, ItNoticesMemoryThatIsFreedTooSoon) {
  const auto free_too_soon = [&] {
    const Tensor to = *test_device.Empty(DType::kInt32, {1});
    test_device.HoldOwn(true);
    const Future<> done = test_device.Run(
        Stream::kCompute,
        {{command::Copy{to.data(), test_device.Empty(DType::kInt32, {1})->data(), 4}}});
    test_device.HoldOwn(false);
    done.WaitFor(Duration::max());
  };
  EXPECT_NONFATAL_FAILURE_ON_ALL_THREADS(free_too_soon(), "freed while a stream still needed it");
}

}  // namespace
}  // namespace plait
