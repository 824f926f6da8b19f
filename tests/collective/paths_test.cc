// The ways that a call can take give the same bits: with or without an operation, packed piece by
// piece or contiguous, and on one thread or several.

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <random>

#include "collective/algorithms/planner.h"
#include "collective/job.h"

namespace plait {
namespace {

// Halves of random bits, every `stride`th of which is an element.
struct Halves {
  Halves(std::int64_t count, std::int64_t step, int seed) : stride(step), memory(count * step, 1) {
    std::minstd_rand random(seed + 1);
    for (std::int64_t i = 0; i < count; ++i) memory[i * stride] = random() & 0xb7ff;
    tensor = Tensor(memory.data(), DType::kFloat16, {count}, {2 * stride});
  }

  // It also checks that nothing between them has changed.
  void AppendTo(std::vector<std::uint16_t>& elements) const {
    bool kept = true;
    for (std::size_t i = 0; i < memory.size(); i += stride) {
      elements.push_back(memory[i]);
      kept &= stride == 1 || memory[i + 1] == 1;
    }
    EXPECT_TRUE(kept);
  }

  std::int64_t stride;
  std::vector<std::uint16_t> memory;
  Tensor tensor;
};

struct Way {
  std::int64_t stride = 1;
  bool blocks = true;
};

// What the call leaves in both its tensors. A send goes to the next rank.
std::vector<std::uint16_t> Outcome(const Group& world, Collective kind, std::int64_t count,
                                   const CallOptions& options, Way way) {
  using enum Collective;
  const bool spreads = kind == kReduceScatter || kind == kScatter || kind == kAllToAll;
  const bool joins = kind == kAllGather || kind == kGather || kind == kAllToAll;
  const Halves in(count * (spreads ? world.size() : 1), way.stride, world.rank());
  const Halves out(count * (joins ? world.size() : 1), way.stride, 100);
  const auto call = [&](auto blocking, auto starting, const auto&... arguments) {
    EXPECT_OK(way.blocks ? (world.*blocking)(arguments..., options)
                         : (world.*starting)(arguments..., options).Wait());
  };
  const Tensor& x = in.tensor;
  const Tensor& y = out.tensor;
  const ReduceOp op = ReduceOp::kMean;
  if (kind == kAllReduce) {
    EXPECT_OK(way.blocks ? world.AllReduce(x, y, op, options)
                         : world.AllReduceAsync(x, y, op, options).Wait());
    EXPECT_OK(way.blocks ? world.AllReduce(x, op, options)
                         : world.AllReduceAsync(x, op, options).Wait());
  }
  if (kind == kBroadcast) call(&Group::Broadcast, &Group::BroadcastAsync, x, 1);
  if (kind == kAllGather) call(&Group::AllGather, &Group::AllGatherAsync, x, y);
  if (kind == kReduce) call(&Group::Reduce, &Group::ReduceAsync, x, 1, op);
  if (kind == kReduceScatter) call(&Group::ReduceScatter, &Group::ReduceScatterAsync, x, y, op);
  if (kind == kGather) call(&Group::Gather, &Group::GatherAsync, x, y, 1);
  if (kind == kScatter) call(&Group::Scatter, &Group::ScatterAsync, x, y, 1);
  if (kind == kAllToAll) call(&Group::AllToAll, &Group::AllToAllAsync, x, y);
  if (kind == kSend) {
    const int previous = (world.rank() + world.size() - 1) % world.size();
    const Future<> sent = world.SendAsync(x, (world.rank() + 1) % world.size());
    const Result<int> source =
        way.blocks ? world.Recv(y, previous) : world.RecvAsync(y, previous).Wait();
    EXPECT_TRUE(source.ok() && *source == previous);
    EXPECT_OK(sent.Wait());
  }
  std::vector<std::uint16_t> elements;
  in.AppendTo(elements);
  out.AppendTo(elements);
  return elements;
}

template <typename Visit>
void ForEachKindOfCall(Visit visit) {
  for (int kind = static_cast<int>(Collective::kAllReduce);
       kind <= static_cast<int>(Collective::kSend); ++kind) {
    visit(static_cast<Collective>(kind));
  }
}

class Paths : public Jobs {};

INSTANTIATE_TEST_SUITE_P(, Paths,
                         testing::Values(Layout{{1, 1}}, Layout{{2, 1}}, Layout{{1, 1, 1}, "tcp"}),
                         LayoutName);

// There are more kinds of call than a group keeps plans for, and ranks mix the two ways.
TEST_P(Paths, SmallCallsAreTheSameWithAndWithoutAnOperation) {
  Run([](const Group& world) {
    std::minstd_rand random(world.rank() + 1);
    for (const std::int64_t count : {0, 1, 41, 16384, 1}) {
      ForEachKindOfCall([&](Collective kind) {
        const auto expected = Outcome(world, kind, count, {}, {.blocks = false});
        for (int repeat = 0; repeat < 6; ++repeat) {
          const Way way = {.blocks = repeat < 3 || random() % 2 == 0};
          EXPECT_TRUE(Outcome(world, kind, count, {}, way) == expected) << Name(kind) << count;
        }
      });
    }
  });
}

// A part has more pieces than a window.
TEST_P(Paths, LargeStridedTensorsAreLikeContiguousOnes) {
  Run([](const Group& world) {
    ForEachKindOfCall([&](Collective kind) {
      std::vector<Algorithm> algorithms = {Algorithm::kAuto};
      if (!Pairwise(kind)) std::ranges::copy(AlgorithmsFor(kind), std::back_inserter(algorithms));
      for (const Algorithm algorithm : algorithms) {
        const CallOptions options = {.algorithm = algorithm};
        EXPECT_TRUE(Outcome(world, kind, 400001, options, {.stride = world.rank() == 0 ? 3 : 2}) ==
                    Outcome(world, kind, 400001, options, {}))
            << Name(kind) << " by " << Name(algorithm);
      }
    });
  });
}

TEST(Threads, ChangeNoResult) {
  std::map<std::pair<int, Collective>, std::vector<std::uint16_t>> expected;
  std::mutex mutex;
  for (const char* threads : {"1", "3"}) {
    setenv("PLAIT_THREADS", threads, 1);
    RunJob({{1, 1}}, [&](const Group& world) {
      ForEachKindOfCall([&](Collective kind) {
        const auto outcome = Outcome(world, kind, 1100001, {}, {});
        const std::scoped_lock lock(mutex);
        EXPECT_TRUE(expected.try_emplace({world.rank(), kind}, outcome).first->second == outcome);
      });
      int helpers = 0;
      for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string name;
        std::ifstream(task.path() / "comm") >> name;
        helpers += name == "plait-copy" ? 1 : 0;
      }
      EXPECT_EQ(helpers > 0, *threads != '1');
      EXPECT_OK(world.Barrier());
    });
  }
  unsetenv("PLAIT_THREADS");
}

TEST(StridedParts, ThatOverlapAreReadBeforeTheyAreWritten) {
  RunJob({{1, 1}}, [](const Group& world) {
    constexpr std::int64_t kCount = 300000;
    std::vector<int> x = PatternOf(world.rank(), kCount);
    const Tensor backwards(&x.back(), DType::kInt32, {kCount}, {-4});
    EXPECT_OK(world.AllReduce(Tensor::Of(x), backwards));
    std::ranges::reverse(x);
    EXPECT_TRUE(x == SumOfPatterns(2, kCount));
  });
}

TEST(StridedParts, OfAnOutputMayInterleaveButNotOverlap) {
  RunJob({{1, 1}}, [](const Group& world) {
    const std::array own = {world.rank(), 10 + world.rank()};
    std::array<int, 6> matrix = {};
    const auto column = [&](int first) { return Tensor(&matrix[first], DType::kInt32, {2}, {8}); };
    EXPECT_OK(world.AllGather(Tensor::Of(own), std::vector{column(0), column(1)}));
    EXPECT_EQ(matrix, (std::array{0, 1, 10, 11, 0, 0}));
    EXPECT_TRUE(FailedWith(world.AllGather(Tensor::Of(own), std::vector{column(0), column(2)}),
                           Code::kInvalidArgument, {"parts 0 and 1 of the output overlap"}));
  });
}

TEST(StridedParts, TakeAShorterMessageAndKeepTheRest) {
  RunJob({{1, 1}}, [](const Group& world) {
    for (const std::size_t bytes : {5, 700001}) {
      std::vector<std::uint8_t> sent(bytes, 2);
      std::vector<std::uint8_t> memory(2000000, 1);
      std::vector<std::uint8_t> expected = memory;
      for (std::size_t i = 0; world.rank() == 1 && i < bytes; ++i) expected[i / 4 * 8 + i % 4] = 2;
      const Tensor strided(memory.data(), DType::kInt32, {250000}, {8});
      EXPECT_OK(world.rank() == 0
                    ? world.Send(Tensor::Of(sent), 1)
                    : world.Recv(strided, 0, 0, {.compare_bytes_only = true}).status());
      EXPECT_TRUE(memory == expected);
    }
  });
}

// Each differs from a call that has just succeeded, and whose plan is kept, in one thing alone.
TEST(RepeatedCalls, AreCheckedLikeTheFirst) {
  using Mistake = std::function<Status(const Group&, Tensor, Tensor)>;
  std::array<float, 4> floats = {};
  const std::vector<std::pair<std::string_view, Mistake>> mistakes = {
      {"read-only",
       [](const Group& world, const Tensor& x, Tensor y) {
         y.set_read_only();
         return world.AllToAll(x, y);
       }},
      {"float32", [&](const Group& world, const Tensor& x,
                      const Tensor& /*y*/) { return world.AllToAll(x, Tensor::Of(floats)); }},
      {"timeout", [](const Group& world, const Tensor& x,
                     const Tensor& y) { return world.AllToAll(x, y, {.timeout = Duration()}); }},
      {"expect", [](const Group& world, const Tensor& x, const Tensor& y) {
         return world.AllToAll(Parts(x, {2, 2}), Parts(Tensor(y.data(), y.dtype(), {3}), {2, 1}));
       }}};
  for (const auto& [words, mistake] : mistakes) {
    RunJob({{1, 1}}, [&](const Group& world) {
      std::array<int, 4> x = {};
      std::array<int, 4> y = {};
      for (int call = 0; call < 3; ++call) EXPECT_OK(world.AllToAll(Tensor::Of(x), Tensor::Of(y)));
      const Status status = world.rank() == 0 ? mistake(world, Tensor::Of(x), Tensor::Of(y))
                                              : world.AllToAll(Tensor::Of(x), Tensor::Of(y));
      EXPECT_NE(status.message().find(words), std::string_view::npos) << status.ToString();
    });
  }
}

}  // namespace
}  // namespace plait
