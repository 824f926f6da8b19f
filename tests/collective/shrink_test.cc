// Shrinking on real links. Ranks that must die or freeze are in the simulator and the Python tests.

#include <algorithm>
#include <latch>

#include "collective/job.h"

namespace plait {
namespace {

class Shrinking : public Jobs {
 protected:
  static void ExpectWorking(const Result<Group>& group, const std::vector<int>& members) {
    ASSERT_OK(group.status());
    EXPECT_EQ(group->global_ranks(), members);
    EXPECT_OK(group->failure());
    std::vector<int> x = PatternOf(group->rank(), 100000);
    EXPECT_OK(group->AllReduce(Tensor::Of(x)));
    EXPECT_TRUE(x == SumOfPatterns(group->size(), x.size()));
  }

  static std::vector<int> AllBut(std::initializer_list<int> gone) {
    std::vector<int> ranks;
    for (int rank = 0; rank < Size(); ++rank) {
      if (std::ranges::count(gone, rank) == 0) ranks.push_back(rank);
    }
    return ranks;
  }
};

INSTANTIATE_TEST_SUITE_P(, Shrinking,
                         testing::Values(Layout{{4}}, Layout{{1, 1, 1, 1}}, Layout{{2, 2}, "tcp"},
                                         Layout{{5, 5}}, Layout{{2, 2}, "ucx"}),
                         LayoutName);

TEST_P(Shrinking, LeavesOutWhoHasGoneAgainAndAgain) {
  Run([](const Group& world) {
    if (world.rank() == 0) return;
    EXPECT_EQ(world.Barrier().code(), Code::kPeerFailed);
    EXPECT_EQ(RanksOf(world.failure()), std::vector{0});
    const Result<Group> fewer = world.Shrink();
    ExpectWorking(fewer, AllBut({0}));
    EXPECT_TRUE(FailedWith(world.Shrink().status(), Code::kFailedPrecondition, {"closed"}));
    world.Close();
    if (!fewer.ok() || world.rank() == 2) return;
    EXPECT_TRUE(FailedWith(fewer->Barrier(), Code::kPeerFailed, {"rank 1 (global rank 2, host"}));
    ExpectWorking(fewer->Shrink(), AllBut({0, 2}));
  });
}

TEST_P(Shrinking, KeepsEverybodyAfterAMismatch) {
  Run([](const Group& world) {
    std::vector<int> x(world.rank() == 1 ? 2 : 3);
    EXPECT_EQ(world.AllReduce(Tensor::Of(x)).code(), Code::kMismatch);
    ExpectWorking(world.Shrink(), AllBut({}));
  });
}

TEST_P(Shrinking, EndsTheCallsOfRanksThatHaveNoticedNothing) {
  Run([](const Group& world) {
    if (world.rank() != 2) {
      EXPECT_TRUE(FailedWith(world.Barrier(), Code::kCancelled, {"rank 2 is shrinking the group"}));
    }
    ExpectWorking(world.Shrink(), AllBut({}));
  });
}

TEST_P(Shrinking, IsNotEndedByTheAbortThatLedToIt) {
  Run([](const Group& world) {
    Group group = world;
    for (int round = 0; round < 20; ++round) {
      const std::jthread aborter([group] {
        if (group.rank() == 0) group.Abort("again");
      });
      EXPECT_EQ(group.Barrier({.key = std::to_string(group.rank())}).code(), Code::kCancelled);
      const Result<Group> next = group.Shrink();
      ASSERT_OK(next.status());
      group = *next;
    }
  });
}

TEST_P(Shrinking, GoesOnWithoutARankThatGivesUpInAnyWay) {
  for (const std::string_view way : {"deadline", "cancel", "abort", "close"}) {
    std::latch given_up(1);
    Run([&](const Group& world) {
      if (world.rank() != 0) {
        given_up.wait();
        return ExpectWorking(world.Shrink(), AllBut({0}));
      }
      const CancellationScope scope;
      const std::jthread meddler([&] {
        EXPECT_FALSE(world.Recv(Tensor(), 1).ok());  // Until the shrinking has begun.
        if (way == "cancel") scope.Cancel();
        if (way == "abort") world.Abort("enough");
        if (way == "close") world.Close();
      });
      const bool hurried = way == "deadline";
      const Duration timeout = std::chrono::milliseconds(hurried ? 1 : 600000);
      const Status status = world.Shrink({.timeout = timeout, .cancellation = scope}).status();
      EXPECT_EQ(status.code(), hurried ? Code::kDeadlineExceeded : Code::kCancelled)
          << status.ToString();
      if (hurried) EXPECT_EQ(RanksOf(status), AllBut({0}));
      given_up.count_down();
    });
  }
}

TEST_P(Shrinking, WorksInASubgroupWhoseErrorsGiveGlobalRanksToo) {
  Run([](const Group& world) {
    const Group group = **world.Split(world.rank() == 0 ? 0 : 1);
    if (world.rank() == 0) return;
    std::vector<int> x(world.rank() == 3 ? 2 : 3);
    EXPECT_TRUE(FailedWith(group.AllReduce(Tensor::Of(x)), Code::kMismatch,
                           {"rank 2 disagrees", "Rank 2 of this group is global rank 3."}));
    if (world.rank() != 3) ExpectWorking(group.Shrink(), AllBut({0, 3}));
  });
}

}  // namespace
}  // namespace plait
