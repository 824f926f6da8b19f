// Compressed sums on every kind of topology, against the bounds that the manual states.

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "collective/calls.h"
#include "sim/cluster.h"
#include "status_matchers.h"

namespace plait::sim {
namespace {

using Floats = std::vector<float>;

struct Spread {
  int size;
  int on_a_host;
  std::size_t part;  // Of each rank. The tensor has one for each.
};

class Compressing : public testing::TestWithParam<Spread> {
 protected:
  void SetUp() override { ASSERT_TRUE(cluster.Join()); }

  // By rank. Magnitudes change from block to block, down to denormals and zeros.
  std::vector<Floats> DrawInputs() {
    std::vector<Floats> inputs(size, Floats(count));
    for (Floats& values : inputs) {
      for (std::size_t i = 0; i < count; ++i) {
        constexpr std::array kScales = {1.0, 1e-3, 1e30, 0.0, 1e-41, 1.0, 40.0};
        values[i] =
            static_cast<float>(std::normal_distribution()(random) * kScales.at(i / 700 % 7));
      }
    }
    return inputs;
  }

  // Gives the whole result. With `strided`, odd ranks have gaps between their elements.
  Floats Sum(Collective kind, ReduceOp op, Compression how, std::vector<Floats> data,
             bool strided = false, std::vector<Floats>* residuals = nullptr) {
    const auto length = static_cast<std::int64_t>(count);
    Floats scattered(count);
    std::vector<Floats> wide(size, Floats(2 * count));
    std::vector<Future<>> calls;
    for (int rank = 0; rank < size; ++rank) {
      for (std::size_t i = 0; i < count; ++i) wide[rank][2 * i] = data[rank][i];
      const Tensor own = strided && rank % 2 == 1
                             ? Tensor(wide[rank].data(), DType::kFloat32, {length}, {8})
                             : Tensor::Of(data[rank]);
      const Tensor share(&scattered[rank * part], DType::kFloat32, {length / size});
      CallOptions options = {.compress = how};
      if (residuals != nullptr) options.residual = Tensor::Of((*residuals)[rank]);
      const Parts parts = own;
      const Calls make = {rank, size, options};
      calls.push_back(cluster.node(rank).Start(kind == Collective::kAllReduce
                                                   ? make.AllReduce(own, own, op)
                                                   : make.ReduceScatter(parts, share, op)));
    }
    cluster.world().RunUntil([&] { return std::ranges::all_of(calls, &Future<>::ready); },
                             kDeadline);
    for (const Future<>& call : calls) EXPECT_OK(call.Wait());
    if (kind == Collective::kReduceScatter) return scattered;
    for (int rank = 1; rank < size; ++rank) {
      for (std::size_t i = 0; strided && rank % 2 == 1 && i < count; ++i)
        data[rank][i] = wide[rank][2 * i];
      EXPECT_EQ(std::memcmp(data[rank].data(), data[0].data(), count * sizeof(float)), 0) << rank;
    }
    return data[0];
  }

  std::size_t BytesBetweenHosts() {
    std::size_t bytes = 0;
    for (int rank = 0; rank < size; ++rank) bytes += cluster.node(rank).host().sent.bytes_away;
    return bytes;
  }

  const int size = GetParam().size;
  const int hosts = (size + GetParam().on_a_host - 1) / GetParam().on_a_host;
  const std::size_t part = GetParam().part;
  const std::size_t count = part * size;
  Cluster cluster{size, GetParam().on_a_host, {{Duration(20'000), 1e9}, {Duration(1000), 1e10}}};
  std::mt19937 random{7};  // NOLINT(bugprone-random-generator-seed)
};

// Over the ranks, of each one's largest magnitude in a block.
double SumOfLargest(const std::vector<Floats>& inputs, std::size_t first, std::size_t count) {
  double sum = 0;
  for (const Floats& values : inputs) {
    const auto [least, most] = std::ranges::minmax(std::span(values).subspan(first, count));
    sum += std::max(-least, most);
  }
  return sum;
}

TEST_P(Compressing, TheErrorKeepsItsBoundAndAllRanksGetTheSameBits) {
  const std::vector<Floats> inputs = DrawInputs();
  std::vector<double> exact(count);
  std::vector<double> magnitude(count);
  for (const Floats& values : inputs) {
    for (std::size_t i = 0; i < count; ++i)
      exact[i] += values[i], magnitude[i] += std::abs(values[i]);
  }
  for (const Collective kind : {Collective::kAllReduce, Collective::kReduceScatter}) {
    for (const Compression how : {Compression::kBFloat16, Compression::kInt8}) {
      const ReduceOp op = random() % 2 == 0 ? ReduceOp::kSum : ReduceOp::kMean;
      const Floats result = Sum(kind, op, how, inputs);
      EXPECT_EQ(result, Sum(kind, op, how, inputs, true));
      const double divisor = op == ReduceOp::kMean ? size : 1;
      const std::size_t whole = kind == Collective::kAllReduce ? count : part;
      double largest = 0;
      for (std::size_t i = 0; i < count; ++i) {
        if (i % whole % 256 == 0)
          largest = SumOfLargest(inputs, i, std::min<std::size_t>(256, whole - i % whole));
        const double bound = (how == Compression::kInt8 ? largest : magnitude[i]) / 126 / divisor;
        ASSERT_LE(std::abs(result[i] - exact[i] / divisor), bound + hosts * 0x1p-126)
            << Name(kind) << " " << Name(how) << " " << i;
      }
    }
  }
}

TEST_P(Compressing, NanInfinityAndTheLargestFloatSurvive) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  constexpr float kLargest = std::numeric_limits<float>::max();
  for (const Collective kind : {Collective::kAllReduce, Collective::kReduceScatter}) {
    for (const Compression how : {Compression::kBFloat16, Compression::kInt8}) {
      for (const float odd : {std::bit_cast<float>(0x7f800001U), kInfinity, -kInfinity, kLargest}) {
        std::vector<Floats> inputs(size, Floats(count));
        const std::size_t at = random() % count;
        inputs[random() % size][at] = odd;
        Floats result = Sum(kind, ReduceOp::kSum, how, inputs);
        EXPECT_THAT(std::exchange(result[at], 0), testing::NanSensitiveFloatEq(odd));
        EXPECT_EQ(result, Floats(count));
      }
    }
  }
}

TEST_P(Compressing, ItSavesBytesBetweenHostsAndLosesNothingOnOne) {
  const std::vector<Floats> inputs = DrawInputs();
  const Floats plain = Sum(Collective::kAllReduce, ReduceOp::kSum, Compression::kNone, inputs);
  for (const auto& [how, bytes] :
       {std::pair(Compression::kBFloat16, 2.0), {Compression::kInt8, 1.016}}) {
    const std::size_t before = BytesBetweenHosts();
    const Floats result = Sum(Collective::kAllReduce, ReduceOp::kSum, how, inputs);
    if (hosts == 1) EXPECT_EQ(result, plain);
    EXPECT_LE(BytesBetweenHosts() - before,
              2.01 * (hosts - 1) * count * bytes + 1000.0 * hosts * size);
  }
}

// Without feedback the small values, beside a large one, are lost in every call.
TEST_P(Compressing, WithAResidualTheErrorDoesNotAddUp) {
  constexpr int kCalls = 20;
  std::vector<Floats> inputs(size, Floats(count, 0.003F));
  for (Floats& values : inputs) {
    for (std::size_t i = 0; i < count; i += 256) values[i] = 1;
  }
  std::vector<Floats> residuals(size, Floats(count));
  Floats spoilt = inputs[0];
  spoilt[0] = std::nanf("");
  std::swap(spoilt, inputs[0]);
  Sum(Collective::kAllReduce, ReduceOp::kMean, Compression::kInt8, inputs, false, &residuals);
  std::swap(spoilt, inputs[0]);
  std::vector<double> total(count);
  for (int call = 0; call < kCalls; ++call) {
    const Floats mean =
        Sum(Collective::kAllReduce, ReduceOp::kMean, Compression::kInt8, inputs, false, &residuals);
    for (std::size_t i = 0; i < count; ++i) total[i] += mean[i];
  }
  for (std::size_t i = 0; i < count; ++i)
    ASSERT_NEAR(total[i], kCalls * inputs[0][i], 2.0 / 126) << i;
}

TEST(CompressedCall, RanksMustAgreeOnIt) {
  Cluster cluster(3, 1, {{Duration(20'000), 1e9}, {Duration(1000), 1e10}});
  ASSERT_TRUE(cluster.Join());
  std::vector<Floats> data(3, Floats(8));
  std::vector<Future<>> calls;
  for (int rank = 0; rank < 3; ++rank) {
    const CallOptions options = {.compress = rank == 1 ? Compression::kNone : Compression::kInt8};
    const Tensor own = Tensor::Of(data[rank]);
    calls.push_back(
        cluster.node(rank).Start(Calls{rank, 3, options}.AllReduce(own, own, ReduceOp::kSum)));
  }
  ASSERT_TRUE(cluster.world().RunUntil([&] { return std::ranges::all_of(calls, &Future<>::ready); },
                                       kDeadline));
  for (const Future<>& call : calls) {
    EXPECT_THAT(call.Wait().message(), testing::HasSubstr("with sum, compressed to int8"));
    EXPECT_THAT(call.Wait().ranks(), testing::ElementsAre(1));
  }
}

INSTANTIATE_TEST_SUITE_P(Spreads, Compressing,
                         testing::Values(Spread{2, 1, 1}, Spread{2, 1, 700'001}, Spread{3, 3, 5000},
                                         Spread{4, 2, 70'003}, Spread{5, 2, 333},
                                         Spread{7, 1, 9000}, Spread{13, 6, 8000}));

}  // namespace
}  // namespace plait::sim
