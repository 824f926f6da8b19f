// Growing on real links. Ranks that must die or freeze are in the simulator and the Python tests.

#include <gmock/gmock.h>

#include "collective/job.h"

namespace plait {
namespace {

class Growing : public Jobs {
 protected:
  static void ExpectSumsRight(const Group& group) {
    std::vector<int> x = PatternOf(group.rank(), 100000);
    EXPECT_OK(group.AllReduce(Tensor::Of(x)));
    EXPECT_TRUE(x == SumOfPatterns(group.size(), x.size()));
  }

  static Group GrowTo(Group group, int size) {
    while (group.size() < size) {
      const Result<Group> grown = group.Grow();
      EXPECT_OK(grown.status());
      if (!grown.ok()) break;
      EXPECT_EQ(std::ssize(grown->newcomers()), grown->size() - group.size());
      EXPECT_EQ(grown->rank(), group.rank());
      group = *grown;
    }
    return group;
  }
};

INSTANTIATE_TEST_SUITE_P(, Growing,
                         testing::Values(Layout{{1}}, Layout{{3}}, Layout{{1, 1}},
                                         Layout{{1}, "tcp"}, Layout{{2, 1}, "tcp"}),
                         LayoutName);

TEST_P(Growing, WithNobodyWaitingTheGroupStays) {
  Run([](const Group& world) {
    EXPECT_OK(world.address().status());
    const Result<Group> same = world.Grow();
    ASSERT_OK(same.status());
    EXPECT_TRUE(*same == world);
    EXPECT_TRUE(same->newcomers().empty());
    ExpectSumsRight(world);
  });
}

// One of them wants TCP, whatever the job has had.
TEST_P(Growing, SeveralComeAtOnceAfterTheOldRanks) {
  Run([](const Group& world) {
    const auto finish = [](const Group& group) {
      const Group whole = GrowTo(group, Size() + 3);
      std::vector<int> ranks(whole.size());
      std::iota(ranks.begin(), ranks.end(), 0);
      EXPECT_EQ(whole.global_ranks(), ranks);
      ExpectSumsRight(whole);
    };
    std::vector<std::jthread> newcomers;
    for (const char* transport : {"auto", "tcp", "auto"}) {
      if (world.rank() != Size() - 1) break;
      newcomers.emplace_back([&, transport, address = *world.address()] {
        const Result<Group> joined = Join(address, {.transport = transport});
        ASSERT_OK(joined.status());
        EXPECT_THAT(joined->newcomers(), testing::Contains(joined->rank()));
        finish(*joined);
      });
    }
    finish(world);
  });
}

TEST(Grow, MatchesNoOtherCall) {
  RunJob({{1, 1}}, [](const Group& world) {
    std::array<std::uint8_t, 1> x = {};
    const Status status =
        world.rank() == 0 ? world.AllReduce(Tensor::Of(x), ReduceOp::kMax) : world.Grow().status();
    EXPECT_EQ(status.code(), Code::kMismatch);
    EXPECT_THAT(status.message(), testing::HasSubstr(": grow"));
  });
}

}  // namespace
}  // namespace plait
