// Sums and means of half types, by every algorithm and on every kind of topology.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "collective/algorithms/planner.h"
#include "collective/calls.h"
#include "sim/cluster.h"
#include "status_matchers.h"

namespace plait::sim {
namespace {

// An accelerator whose work ends at once.
class InstantDevice final : public Accelerator {
 public:
  std::string name() const override { return "an instant device"; }
  int cuda_index() const override { return -1; }
  Result<std::shared_ptr<void>> Allocate(std::size_t bytes) override {
    return std::shared_ptr<void>(std::make_shared<std::uint64_t[]>(bytes / 8 + 1));
  }
  Result<std::shared_ptr<void>> AllocatePinned(std::size_t bytes) override {
    return Allocate(bytes);
  }
  Future<> After(void* /*stream*/) override { return Future<>::Ready({}); }

  Future<> Run(Stream /*stream*/, Batch batch) override {
    for (const Command& any : batch.commands) {
      if (const auto* it = std::get_if<command::Reduce>(&any)) {
        Reduce({it->dtype, it->op, it->divisor}, it->operands, it->out, it->count);
      } else if (const auto* convert = std::get_if<command::Convert>(&any)) {
        (convert->widens ? Widen : Narrow)(convert->narrow, convert->from, convert->to,
                                           convert->count);
      } else {
        const auto& copy = std::get<command::Copy>(any);
        std::copy_n(copy.from, copy.bytes, copy.to);
      }
    }
    return Future<>::Ready({});
  }
};

using Halves = std::vector<std::uint16_t>;

struct Format {
  Halves From(const std::vector<float>& values) const {
    Halves halves(values.size());
    Narrow(dtype, Tensor::Of(values).data(), Tensor::Of(halves).data(), values.size());
    return halves;
  }
  std::vector<float> Values(const Halves& halves) const {
    std::vector<float> values(halves.size());
    Widen(dtype, Tensor::Of(halves).data(), Tensor::Of(values).data(), values.size());
    return values;
  }

  DType dtype;
  double largest;
  double smallest;
  double roundoff;
};

constexpr Format kFormats[] = {{DType::kFloat16, 65504, 0x1p-24, 0x1p-11},
                               {DType::kBFloat16, 0x1.fep127, 0x1p-133, 0x1p-8}};

struct Shape {
  int size;
  int on_a_host;
  std::size_t count;  // A multiple of the size.
};

class Accuracy : public testing::TestWithParam<Shape> {
 protected:
  void SetUp() override { ASSERT_TRUE(cluster.Join()); }

  // By rank. Ordinary numbers and denormals; and if `extreme`, in the first third, numbers whose
  // total is at the edge of the type, and whose partial sums are far beyond it.
  std::vector<Halves> Draw(const Format& format, ReduceOp op, bool extreme) {
    std::vector<Halves> inputs;
    for (int rank = 0; rank < size; ++rank) {
      std::vector<float> values(count);
      for (std::size_t i = 0; i < count; ++i) {
        const double small =
            std::normal_distribution()(random) * (i % 5 == 0 ? 8 * format.smallest : 1);
        const int turn = static_cast<int>((rank + i) % size);
        const int pairs = (size - 1) / 2;
        const double cancels = turn <= pairs ? 1 : turn <= 2 * pairs ? -1 : 0;
        const double large = op == ReduceOp::kMean ? format.largest * (i % 2 == 0 ? 1 : 0.61)
                             : i % 2 == 0          ? format.largest * cancels
                                          : format.largest / size * (1 - 0.004 * std::abs(small));
        values[i] = static_cast<float>(extreme && i < count / 3 ? large : small);
      }
      inputs.push_back(format.From(values));
    }
    return inputs;
  }

  // Gives the whole result, joined from wherever it ends up.
  Halves Make(Collective kind, const Format& format, ReduceOp op, const CallOptions& options,
              std::vector<Halves> data, bool on_device) {
    const auto part = static_cast<std::int64_t>(count / size);
    Halves scattered(count);
    std::vector<Future<>> calls;
    for (int rank = 0; rank < size; ++rank) {
      Tensor own(data[rank].data(), format.dtype, {part * size});
      Tensor share(&scattered[rank * part], format.dtype, {part});
      for (Tensor* tensor : {&own, &share})
        tensor->set_accelerator(on_device && rank != 1 ? &device : nullptr);
      const Parts parts = own;
      const Calls make = {rank, size, options};
      calls.push_back(cluster.node(rank).Start(
          kind == Collective::kAllReduce ? make.AllReduce(own, own, op)
          : kind == Collective::kReduce  ? make.Reduce(own, 0, op)
                                         : make.ReduceScatter(parts, share, op)));
    }
    cluster.world().RunUntil([&] { return std::ranges::all_of(calls, &Future<>::ready); },
                             2 * kDeadline);
    for (const Future<>& call : calls) EXPECT_OK(call.Wait());
    if (kind == Collective::kAllReduce) EXPECT_EQ(std::ranges::count(data, data[0]), size);
    return kind == Collective::kReduceScatter ? scattered : data[0];
  }

  // How many partial sums the manual allows to be rounded.
  int Roundings(Collective kind, Algorithm algorithm) const {
    if (kind != Collective::kAllReduce) return 0;
    if (algorithm == Algorithm::kRing) return hosts == 1 ? 0 : hosts;
    const bool hierarchical =
        algorithm == Algorithm::kHierarchical || (algorithm == Algorithm::kAuto && hosts < size);
    return hierarchical ? hosts - 1 : 0;
  }

  void ExpectClose(const Format& format, ReduceOp op, const std::vector<Halves>& inputs,
                   const Halves& result, int roundings) const {
    std::vector<double> exact(count);
    std::vector<double> magnitude(count);
    const double divisor = op == ReduceOp::kMean ? size : 1;
    for (const Halves& input : inputs) {
      for (std::size_t i = 0; const double value : format.Values(input)) {
        exact[i] += value / divisor;
        magnitude[i++] += std::abs(value) / divisor;
      }
    }
    const std::vector<float> got = format.Values(result);
    for (std::size_t i = 0; i < count; ++i) {
      if (std::abs(exact[i]) > format.largest * (1 + 1e-12)) continue;
      const double bound = format.roundoff * std::abs(exact[i]) +
                           format.smallest * (op == ReduceOp::kMean ? 1 : 0) +
                           (roundings * format.roundoff + size * 0x1p-24) * magnitude[i];
      if (!(std::abs(got[i] - exact[i]) <= bound))
        FAIL() << got[i] << " for " << exact[i] << " at " << i;
    }
  }

  std::size_t BytesBetweenHosts() {
    std::size_t bytes = 0;
    for (int rank = 0; rank < size; ++rank)
      bytes += std::exchange(cluster.node(rank).host().sent, {}).bytes_away;
    return bytes;
  }

  const int size = GetParam().size;
  const int hosts = (size - 1) / GetParam().on_a_host + 1;
  const std::size_t count = GetParam().count;
  std::mt19937 random{1};
  InstantDevice device;
  Cluster cluster{size,
                  GetParam().on_a_host,
                  {{std::chrono::microseconds(20), 1e10}, {std::chrono::microseconds(1), 1e11}}};
};

// Two hosts with more pieces than a window; one host; a host each; uneven hosts; hosts in trees.
INSTANTIATE_TEST_SUITE_P(
    , Accuracy,
    testing::Values(Shape{2, 1, 40'000}, Shape{4, 2, 40'000}, Shape{3, 2, 600'000},
                    Shape{5, 5, 40'000}, Shape{9, 9, 18'000}, Shape{6, 1, 36'000},
                    Shape{8, 3, 40'000}, Shape{12, 2, 24'000}, Shape{12, 2, 120}),
    [](const auto& test) {
      return fmt::format("{}_by_{}_of_{}", test.param.size, test.param.on_a_host, test.param.count);
    });

TEST_P(Accuracy, WhatFitsIsFiniteWithinItsBoundAndTheSameOnADevice) {
  for (const Format& format : kFormats) {
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMean}) {
      const std::vector<Halves> inputs = Draw(format, op, true);
      for (const Collective kind :
           {Collective::kAllReduce, Collective::kReduce, Collective::kReduceScatter}) {
        std::vector algorithms = {Algorithm::kAuto};
        std::ranges::copy(AlgorithmsFor(kind), std::back_inserter(algorithms));
        for (const Algorithm algorithm : algorithms) {
          SCOPED_TRACE(fmt::format("{} {} {} by {}", Name(format.dtype), Name(op), Name(kind),
                                   Name(algorithm)));
          const Halves result = Make(kind, format, op, {.algorithm = algorithm}, inputs, false);
          ExpectClose(format, op, inputs, result, Roundings(kind, algorithm));
          EXPECT_TRUE(result == Make(kind, format, op, {.algorithm = algorithm}, inputs, true));
        }
      }
    }
  }
}

TEST_P(Accuracy, ASumThatDoesNotFitIsInfinite) {
  for (const Format& format : kFormats) {
    const Halves each =
        format.From(std::vector(count, static_cast<float>(1.02 * format.largest / size)));
    const Halves sum =
        Make(Collective::kAllReduce, format, ReduceOp::kSum, {}, std::vector(size, each), false);
    EXPECT_EQ(std::ranges::count(format.Values(sum), INFINITY), count) << Name(format.dtype);
  }
}

TEST_P(Accuracy, OrdinaryNumbersCrossBetweenHostsInTheirOwnSize) {
  for (const Format& format : kFormats) {
    const std::vector<Halves> inputs = Draw(format, ReduceOp::kSum, false);
    Make(Collective::kAllReduce, format, ReduceOp::kSum, {}, inputs, false);  // It opens the links.
    BytesBetweenHosts();
    Make(Collective::kAllReduce, format, ReduceOp::kSum, {}, inputs, false);
    constexpr std::size_t kHeadersAndInlinePayloads = 4096;
    EXPECT_LE(BytesBetweenHosts(),
              2 * (hosts - 1) * count * SizeOf(format.dtype) + hosts * kHeadersAndInlinePayloads);
  }
}

}  // namespace
}  // namespace plait::sim
