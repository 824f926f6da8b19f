// The collectives with a part for each rank, and reduce, on real links.

#include <algorithm>

#include "collective/job.h"

namespace plait {
namespace {

class WithParts : public Jobs {};

INSTANTIATE_TEST_SUITE_P(, WithParts,
                         testing::Values(Layout{{1}}, Layout{{1, 1}}, Layout{{3}},
                                         Layout{{1, 1, 1, 1}}, Layout{{2, 1}, "tcp"},
                                         Layout{{3, 3}, "tcp"}, Layout{{2, 1}, "ucx"}),
                         LayoutName);

enum class Form : std::uint8_t { kFlat, kList, kMappedStridedList };

// Empty parts, inline parts and parts of many windows, side by side. Scale 0 makes them all equal.
std::size_t CountOf(int scale, int from, int to) {
  constexpr std::size_t kCounts[] = {3, 0, 600001, 17, 20000};
  return scale == 0 ? 40000 : kCounts[(2 * from + to + scale) % 5];
}

// The memory of a side, in one of the forms in which it can be passed.
class Pieces {
 public:
  Pieces(Form form, const std::vector<std::vector<int>>& values) : form_(form) {
    std::size_t total = 0;
    for (const auto& part : values) total += counts_.emplace_back(part.size());
    const bool mapped = form == Form::kMappedStridedList;
    plain_.resize(mapped ? 0 : total);
    memory_ = mapped ? *Tensor::Empty(DType::kInt32, {2 * static_cast<std::int64_t>(total)})
                     : Tensor::Of(plain_);
    int* next = memory_.elements<int>().data();
    for (const auto& part : values) {
      const std::int64_t stride = mapped && list_.size() == 1 ? 2 : 1;
      list_.push_back({next, DType::kInt32, {std::ssize(part)}, {4 * stride}});
      for (const int value : part) *std::exchange(next, next + stride) = value;
    }
  }

  Parts parts() const { return form_ == Form::kFlat ? Parts(memory_, counts_) : Parts(list_); }

  std::vector<std::vector<int>> values() const {
    std::vector<std::vector<int>> all;
    for (const Tensor& part : list_) {
      all.emplace_back(part.count());
      const auto* data = reinterpret_cast<const int*>(part.data());
      for (std::size_t i = 0; i < part.count(); ++i)
        all.back()[i] = data[part.contiguous() ? i : 2 * i];
    }
    return all;
  }

 private:
  Form form_;
  std::vector<std::size_t> counts_;
  std::vector<int> plain_;
  Tensor memory_;
  std::vector<Tensor> list_;
};

template <typename Make>
std::vector<std::vector<int>> ForEachRank(const Group& world, Make make) {
  std::vector<std::vector<int>> all(world.size());
  for (int rank = 0; rank < world.size(); ++rank) all[rank] = make(rank);
  return all;
}

std::vector<std::vector<int>> Blank(std::vector<std::vector<int>> values) {
  for (auto& part : values) std::ranges::fill(part, -1);
  return values;
}

template <typename Body>
void ForEachCase(Body body) {
  for (const Form form : {Form::kFlat, Form::kList, Form::kMappedStridedList}) {
    for (const int scale : {0, 1 + static_cast<int>(form)}) body(form, scale);
  }
}

TEST_P(WithParts, AllToAll) {
  Run([](const Group& world) {
    ForEachCase([&](Form form, int scale) {
      const auto flow = [&](int from, int to) {
        return PatternOf(10 * from + to, CountOf(scale, from, to));
      };
      const Pieces input(form, ForEachRank(world, [&](int to) { return flow(world.rank(), to); }));
      const auto expected = ForEachRank(world, [&](int from) { return flow(from, world.rank()); });
      const Pieces output(form, Blank(expected));
      ASSERT_OK(world.AllToAllAsync(input.parts(), output.parts()).Wait());
      EXPECT_TRUE(output.values() == expected);
      if (scale != 0) return;
      const Parts both = input.parts();
      ASSERT_OK(world.AllToAll(both, both));
      EXPECT_TRUE(input.values() == expected);
    });
  });
}

TEST_P(WithParts, GatherScatterAndAllGather) {
  Run([](const Group& world) {
    ForEachCase([&](Form form, int scale) {
      const int root = scale % world.size();
      const auto all =
          ForEachRank(world, [&](int rank) { return PatternOf(rank, CountOf(scale, 0, rank)); });
      const std::vector<int>& own = all[world.rank()];
      const Pieces gathered(form, Blank(all));
      ASSERT_OK(world.Gather(Tensor::Of(own), gathered.parts(), root));
      EXPECT_TRUE(gathered.values() == (world.rank() == root ? all : Blank(all)));
      std::vector<int> back(own.size());
      ASSERT_OK(
          world.Scatter(world.rank() == root ? gathered.parts() : Parts(), Tensor::Of(back), root));
      EXPECT_TRUE(back == own);
      const Pieces everywhere(form, Blank(all));
      ASSERT_OK(world.AllGather(Tensor::Of(own), everywhere.parts()));
      EXPECT_TRUE(everywhere.values() == all);
    });
  });
}

TEST_P(WithParts, ReduceScatterLeavesItsInput) {
  Run([](const Group& world) {
    ForEachCase([&](Form form, int scale) {
      const auto own = ForEachRank(
          world, [&](int part) { return PatternOf(world.rank(), CountOf(scale, 0, part)); });
      const Pieces input(form, own);
      std::vector<int> sum = SumOfPatterns(world.size(), own[world.rank()].size());
      std::vector<int> output(sum.size());
      ASSERT_OK(world.ReduceScatter(input.parts(), Tensor::Of(output)));
      EXPECT_TRUE(output == sum);
      ASSERT_OK(world.ReduceScatter(input.parts(), Tensor::Of(output), ReduceOp::kMean));
      for (int& value : sum) value /= world.size();
      EXPECT_TRUE(output == sum && input.values() == own);
    });
  });
}

TEST_P(WithParts, ReduceChangesOnlyTheRoot) {
  Run([](const Group& world) {
    for (const std::size_t count : {0, 5, 16385, 1000003}) {
      for (const int root : {0, world.size() - 1}) {
        std::vector<int> x = PatternOf(world.rank(), count);
        ASSERT_OK(world.Reduce(Tensor::Of(x), root));
        EXPECT_TRUE(x == (world.rank() == root ? SumOfPatterns(world.size(), count)
                                               : PatternOf(world.rank(), count)));
      }
    }
  });
}

TEST_P(WithParts, ATreeReducesToEveryRootAndRoundsOnce) {
  Run([](const Group& world) {
    const CallOptions tree = {.algorithm = Algorithm::kTree};
    for (int root = 0; root < world.size(); ++root) {
      const std::size_t count = root % 2 == 0 ? 700001 : 5;
      const std::vector<int> own = PatternOf(world.rank(), count);
      const Tensor x = *Tensor::Empty(DType::kInt32, {std::ssize(own)});
      std::ranges::copy(own, x.elements<int>().begin());
      EXPECT_OK(world.Reduce(x, root, ReduceOp::kSum, tree));
      EXPECT_TRUE(std::ranges::equal(
          x.elements<int>(), world.rank() == root ? SumOfPatterns(world.size(), count) : own));
    }
    // In bfloat16, 256 + 1 is 256.
    std::array<std::uint16_t, 1> half = {world.rank() == 0 ? std::uint16_t{0x4380}
                                                           : std::uint16_t{0x3f80}};
    EXPECT_OK(world.Reduce({half.data(), DType::kBFloat16, {1}}, 0, ReduceOp::kSum, tree));
    const int ones = world.size() - 1;
    if (world.rank() == 0) EXPECT_EQ(half[0], 0x4380 + ones / 2 + (ones % 4 == 3 ? 1 : 0));
  });
}

TEST_P(WithParts, SplitMakesGroupsThatLiveByThemselves) {
  Run([](const Group& world) {
    const int color = world.rank() == 2 ? -1 : world.rank() % 2;
    const Result<std::optional<Group>> split = world.Split(color, -world.rank());
    ASSERT_OK(split.status());
    ASSERT_EQ(split->has_value(), color >= 0);
    world.Close();
    if (color < 0) return;
    std::vector<int> expected;
    for (int rank = world.size() - 1; rank >= 0; --rank) {
      if (rank != 2 && rank % 2 == color) expected.push_back(rank);
    }
    const std::array own = {world.rank()};
    std::vector<int> members(expected.size());
    ASSERT_OK((*split)->AllGather(Tensor::Of(own), Tensor::Of(members)));
    EXPECT_EQ(members, expected);
  });
}

TEST(UnevenParts, TheRankWhoseLengthDiffersIsNamed) {
  for (const Layout& layout : {Layout{{3}}, Layout{{10}}}) {
    RunJob(layout, [](const Group& world) {
      const auto ranks = static_cast<std::size_t>(world.size());
      const std::size_t count = world.rank() == 2 ? 0 : 4;
      std::vector<int> own(count);
      std::vector<int> usual(4 * ranks);
      std::vector<int> in(count * ranks);
      std::vector<int> out(count * ranks);
      for (const Status& status :
           {world.Gather(Tensor::Of(own), Tensor::Of(usual), 1, {.key = "a"}),
            world.Scatter(Tensor::Of(usual), Tensor::Of(own), 0, {.key = "b"}),
            world.AllToAll(Tensor::Of(in), Tensor::Of(out), {.key = "c"}),
            world.ReduceScatter(Tensor::Of(in), Tensor::Of(own))}) {
        EXPECT_TRUE(FailedWith(status, Code::kMismatch, {"rank 2 disagrees", "length"}));
        EXPECT_EQ(RanksOf(status), std::vector{2});
      }
    });
  }
}

TEST(UnevenParts, MustAddUp) {
  RunJob({{2}}, [](const Group& world) {
    std::array<int, 3> x = {};
    const Tensor tensor = Tensor::Of(x);
    const auto invalid = [&](const Parts& parts, std::string_view words) {
      EXPECT_TRUE(FailedWith(world.AllToAll(parts, parts), Code::kInvalidArgument, {words}));
    };
    invalid(tensor, "2 equal parts");
    invalid({tensor, {1, 1}}, "[1, 1]");
    invalid({tensor, {4, ~std::size_t{0}}}, "3 elements");
    invalid(std::vector{tensor}, "a list of 1");
    invalid(std::vector<Tensor>(), "a list of 0");
    EXPECT_OK(world.Barrier());
  });
}

}  // namespace
}  // namespace plait
