// Results on real links, against a local computation.

#include <algorithm>
#include <cstring>
#include <random>

#include "collective/algorithms/planner.h"
#include "collective/job.h"

namespace plait {
namespace {

class Results : public Jobs {
 protected:
  // Around the sizes at which inline payloads, parts and pieces end, and beyond a window of pieces.
  static std::vector<std::size_t> Counts() {
    const auto size = static_cast<std::size_t>(Size());
    std::vector<std::size_t> counts = {0,    1,    size - 1, size * 16 + 1, 4097,
                                       8192, 8193, 16384,    16385,         131073};
    if (size < 5) counts.push_back(700001);
    return counts;
  }

  static std::vector<Algorithm> Algorithms(Collective kind) {
    std::vector<Algorithm> all = {Algorithm::kAuto};
    std::ranges::copy(AlgorithmsFor(kind), std::back_inserter(all));
    return all;
  }
};

INSTANTIATE_TEST_SUITE_P(, Results,
                         testing::Values(Layout{{1}}, Layout{{2}}, Layout{{1, 1}},
                                         Layout{{1, 1}, "tcp"}, Layout{{1, 1, 1, 1}},
                                         Layout{{2, 1}, "tcp"}, Layout{{3, 2}, "tcp"},
                                         Layout{{4, 2, 3}}, Layout{{1, 1, 1}, "ucx"}),
                         LayoutName);

Tensor Copy(const std::vector<int>& values, bool mapped) {
  const Dims shape = {std::ssize(values)};
  const auto owner = std::make_shared<std::vector<int>>(values);
  Tensor tensor = mapped ? *Tensor::Empty(DType::kInt32, shape)
                         : Tensor(owner->data(), DType::kInt32, shape, {}, owner);
  std::ranges::copy(values, tensor.elements<int>().begin());
  return tensor;
}

bool Equal(const Tensor& tensor, const std::vector<int>& values) {
  return std::ranges::equal(tensor.elements<int>(), values);
}

TEST_P(Results, AllReduceByEveryAlgorithm) {
  Run([](const Group& world) {
    for (const std::size_t count : Counts()) {
      const std::vector<int> own = PatternOf(world.rank(), count);
      const std::vector<int> sum = SumOfPatterns(world.size(), count);
      for (const Algorithm algorithm : Algorithms(Collective::kAllReduce)) {
        SCOPED_TRACE(testing::Message() << count << " by " << Name(algorithm));
        for (const bool mapped : {world.rank() == 1, true}) {
          const Tensor x = Copy(own, mapped);
          const Tensor y = Copy(std::vector<int>(count), mapped);
          ASSERT_OK(world.AllReduce(x, y, ReduceOp::kSum, {.algorithm = algorithm}));
          EXPECT_TRUE(Equal(x, own) && Equal(y, sum));
          ASSERT_OK(world.AllReduce(x, ReduceOp::kSum, {.algorithm = algorithm}));
          EXPECT_TRUE(Equal(x, sum));
        }
      }
    }
  });
}

TEST_P(Results, SubdividedRingsDivideOnce) {
  Run([](const Group& world) {
    for (const CallOptions& options :
         {CallOptions{.subdivisions = 2}, CallOptions{.subdivisions = 64},
          CallOptions{.subdivision_offsets = {0, -1, 2}}}) {
      for (const std::size_t count : Counts()) {
        const std::vector<int> own = PatternOf(world.rank(), count);
        std::vector<double> x(own.begin(), own.end());
        ASSERT_OK(world.AllReduce(Tensor::Of(x), ReduceOp::kMean, options));
        EXPECT_TRUE(std::ranges::equal(x, SumOfPatterns(world.size(), count), {}, {},
                                       [&](double sum) { return sum / world.size(); }));
      }
    }
  });
}

TEST_P(Results, AnIntegerMeanTruncatesAndDoesNotOverflow) {
  Run([](const Group& world) {
    const auto value = [](int rank, std::size_t i) { return i % 2 == 0 ? 127 - rank : rank - 128; };
    for (const Algorithm algorithm : Algorithms(Collective::kAllReduce)) {
      for (const std::size_t count : {3, 400001}) {
        std::vector<std::int8_t> x(count);
        std::vector<std::int8_t> mean(count);
        for (std::size_t i = 0; i < count; ++i) {
          int sum = 0;
          for (int rank = 0; rank < world.size(); ++rank) sum += value(rank, i);
          x[i] = static_cast<std::int8_t>(value(world.rank(), i));
          mean[i] = static_cast<std::int8_t>(sum / world.size());
        }
        ASSERT_OK(world.AllReduce(Tensor::Of(x), ReduceOp::kMean, {.algorithm = algorithm}));
        EXPECT_TRUE(x == mean) << count << " by " << Name(algorithm);
      }
    }
  });
}

TEST_P(Results, HalfTypesAccumulateInFloat32) {
  Run([](const Group& world) {
    // In bfloat16 256 + 1 is 256 again, so the ones count only if they are added in float32.
    const int ones = (world.size() - 1) / 2 * 2;
    for (const Algorithm algorithm : Algorithms(Collective::kAllReduce)) {
      for (const std::int64_t count : {5, 200001}) {
        std::vector<std::uint16_t> x(count, world.rank() == 0      ? 0x4380
                                            : world.rank() <= ones ? 0x3f80
                                                                   : 0);
        ASSERT_OK(world.AllReduce({x.data(), DType::kBFloat16, {count}}, ReduceOp::kSum,
                                  {.algorithm = algorithm}));
        EXPECT_EQ(std::ranges::count(x, 0x4380 + ones / 2), count) << Name(algorithm);
      }
    }
  });
}

TEST_P(Results, BitsAreTheSameOnEveryRankInEveryRunAndForEveryKindOfMemory) {
  std::mutex mutex;
  std::map<std::pair<Algorithm, std::size_t>, std::vector<float>> first;
  for (const std::size_t run : {0, 1}) {
    Run([&](const Group& world) {
      for (const Algorithm algorithm : Algorithms(Collective::kAllReduce)) {
        for (const std::size_t count : {99, 70001}) {
          const Tensor mapped =
              *Tensor::Empty(DType::kFloat32, {static_cast<std::int64_t>(count + 1)});
          std::vector<float> plain(count);
          const std::span<float> x = run == 0 ? plain : mapped.elements<float>().subspan(1);
          std::mt19937 random(world.rank());
          for (float& value : x) value = std::normal_distribution<float>(0, 1e3)(random);
          ASSERT_OK(world.AllReduce(Tensor::Of(x), ReduceOp::kMean,
                                    {.key = run == 0 ? "" : "key", .algorithm = algorithm}));
          const std::lock_guard lock(mutex);
          const auto& known =
              first.try_emplace({algorithm, count}, x.begin(), x.end()).first->second;
          EXPECT_TRUE(std::ranges::equal(x, known)) << count << " by " << Name(algorithm);
        }
      }
    });
  }
}

TEST_P(Results, BroadcastFromEveryRoot) {
  Run([](const Group& world) {
    for (const std::size_t count : Counts()) {
      for (const Algorithm algorithm : Algorithms(Collective::kBroadcast)) {
        for (int root = 0; root < world.size(); ++root) {
          Tensor x = Copy(PatternOf(world.rank(), count), root % 2 == 1);
          if (root == world.rank()) x.set_read_only();
          ASSERT_OK(world.Broadcast(x, root, {.algorithm = algorithm}));
          EXPECT_TRUE(Equal(x, PatternOf(root, count))) << count << " by " << Name(algorithm);
        }
      }
    }
  });
}

TEST_P(Results, AllGatherWhereverTheInputLies) {
  Run([](const Group& world) {
    for (const std::size_t count : Counts()) {
      const std::vector<int> own = PatternOf(world.rank(), count);
      std::vector<int> joined;
      for (int rank = 0; rank < world.size(); ++rank) {
        std::ranges::copy(PatternOf(rank, count), std::back_inserter(joined));
      }
      for (const Algorithm algorithm : Algorithms(Collective::kAllGather)) {
        // Apart from the output, in its own place there, and in that of rank 0.
        for (const int place : {-1, world.rank(), 0}) {
          const Tensor y = Copy(std::vector<int>(joined.size()), place != 0);
          const Tensor x = place < 0 ? Tensor::Of(own)
                                     : Tensor::Of(y.elements<int>().subspan(place * count, count));
          if (place >= 0) std::ranges::copy(own, x.elements<int>().begin());
          ASSERT_OK(world.AllGather(x, y, {.algorithm = algorithm}));
          EXPECT_TRUE(Equal(y, joined)) << count << " by " << Name(algorithm) << " at " << place;
        }
      }
    }
  });
}

TEST_P(Results, AStridedTensorChangesOnlyItsOwnElements) {
  Run([](const Group& world) {
    constexpr std::size_t kCount = 50000;
    std::vector<int> memory = PatternOf(world.rank(), 3 * kCount);
    std::vector<int> expected = memory;
    const std::vector<int> sum = SumOfPatterns(world.size(), 3 * kCount);
    for (std::size_t i = 1; i < memory.size(); i += 3) expected[i] = sum[i];
    ASSERT_OK(world.AllReduce({&memory[3 * kCount - 2], DType::kInt32, {kCount}, {-12}}));
    EXPECT_TRUE(memory == expected);
  });
}

TEST_P(Results, NobodyPassesABarrierBeforeAllHaveCome) {
  std::atomic<int> arrivals = 0;
  Run([&](const Group& world) {
    for (int round = 1; round <= 200; ++round) {
      ++arrivals;
      ASSERT_OK(world.Barrier());
      EXPECT_GE(arrivals, round * world.size());
    }
  });
}

}  // namespace
}  // namespace plait
