// Groups that share their ranks' links and threads.

#include <filesystem>
#include <latch>

#include "collective/job.h"

namespace plait {
namespace {

class Subgroups : public Jobs {};

INSTANTIATE_TEST_SUITE_P(, Subgroups,
                         testing::Values(Layout{{4}}, Layout{{1, 1, 1, 1}},
                                         Layout{{1, 1, 1, 1}, "tcp"}, Layout{{2, 2}}),
                         LayoutName);

int SumOfRanks(const Group& group) {
  std::array x = {group.global_ranks()[group.rank()]};
  EXPECT_OK(group.AllReduce(Tensor::Of(x)));
  return x[0];
}

std::ptrdiff_t Entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

TEST_P(Subgroups, AThousandAddNoDescriptorAndNoThread) {
  Run([](const Group& world) {
    EXPECT_OK(world.Barrier());
    // The ranks share this process, and counting takes a descriptor itself.
    const auto count = [&](const char* folder) { return world.rank() == 0 ? Entries(folder) : 0; };
    const std::ptrdiff_t descriptors = count("/proc/self/fd");
    const std::ptrdiff_t threads = count("/proc/self/task");
    std::vector<Group> groups;
    for (int made = 0; made < 1000; ++made) {
      EXPECT_EQ(SumOfRanks(groups.emplace_back(*world.Subgroup({3, 1, 0, 2}))), 6);
    }
    // Those of start-up may have gone since.
    EXPECT_LE(count("/proc/self/fd"), descriptors);
    EXPECT_LE(count("/proc/self/task"), threads);
    EXPECT_OK(world.Barrier());
  });
}

TEST_P(Subgroups, OnlyTheMembersMakeOneAndItOutlivesItsParent) {
  Run([](const Group& world) {
    if (world.rank() % 2 == 0) return;
    const Group pair = *world.Subgroup({3, 1}, {.name = "pair"});
    EXPECT_EQ(pair.name(), "pair");
    EXPECT_EQ(pair.global_ranks(), (std::vector{3, 1}));
    const Group inner = *pair.Subgroup({1, 0});
    world.Close();
    pair.Close();
    EXPECT_EQ(SumOfRanks(inner), 4);
    EXPECT_TRUE(FailedWith(world.Subgroup({3, 1}).status(), Code::kFailedPrecondition, {"closed"}));
  });
}

TEST_P(Subgroups, BadRanksAreRefused) {
  Run([](const Group& world) {
    const int own = world.rank();
    const auto refused = [&](const std::vector<int>& ranks, std::string_view words) {
      return FailedWith(world.Subgroup(ranks).status(), Code::kInvalidArgument, {words});
    };
    EXPECT_TRUE(refused({own, 4}, "rank 4 is out of range"));
    EXPECT_TRUE(refused({own, own}, "twice"));
    EXPECT_TRUE(refused({}, "is not listed"));
  });
}

TEST_P(Subgroups, AnAbortAMismatchAndACloseEachEndOnlyTheirOwnGroup) {
  Run([](const Group& world) {
    const Group aborted = **world.Split(0);
    const Group mismatched = **world.Split(0);
    const Group closed = **world.Split(0);
    EXPECT_OK(world.Barrier());
    if (world.rank() == 1) {
      aborted.Abort("enough");
      closed.Close("it is tired");
    } else {
      EXPECT_TRUE(FailedWith(closed.Barrier(), Code::kPeerFailed, {"rank 1", "it is tired"}));
      std::array x = {0};
      EXPECT_FALSE(closed.Recv(Tensor::Of(x), 1).ok());
    }
    EXPECT_TRUE(FailedWith(aborted.Barrier(), Code::kCancelled, {"enough"}));
    std::vector<int> x(world.rank() == 2 ? 2 : 1);
    EXPECT_TRUE(FailedWith(mismatched.AllReduce(Tensor::Of(x)), Code::kMismatch));
    EXPECT_EQ(SumOfRanks(*aborted.Subgroup({0, 1, 2, 3})), 6);
    EXPECT_EQ(SumOfRanks(world), 6);
  });
}

// The news of a failure may come later than a message on a link, but not later than other news.
TEST_P(Subgroups, OneThatIsLateIsNamedAndThenLearnsWhy) {
  Run([](const Group& world) {
    if (world.rank() < 2) {
      const Group signal = *world.Subgroup({0, 1}, {"signal"});
      if (world.rank() == 1) EXPECT_TRUE(FailedWith(signal.Barrier(), Code::kCancelled, {"now"}));
      const Duration timeout = std::chrono::milliseconds(world.rank() == 0 ? 50 : 600'000);
      EXPECT_TRUE(FailedWith(world.Subgroup({0, 1}, {"pair", timeout}).status(),
                             Code::kDeadlineExceeded,
                             {"making group \"pair\"", "rank 1 has not made the call"}));
      if (world.rank() == 0) signal.Abort("come now");
      EXPECT_EQ(SumOfRanks(*world.Subgroup({0, 1}, {"pair"})), 1);
    }
    EXPECT_OK(world.Barrier());
  });
}

TEST_P(Subgroups, OneWithARankThatHasGoneFailsAndOneWithoutItWorks) {
  Run([](const Group& world) {
    if (world.rank() == 3) return world.Close("it is tired");
    EXPECT_TRUE(FailedWith(world.Subgroup({0, 1, 2, 3}).status(), Code::kPeerFailed,
                           {"rank 3", "it is tired"}));
    EXPECT_EQ(SumOfRanks(*world.Subgroup({0, 1, 2})), 3);
  });
}

// Rank 1 waits in another group, and rank 3 in no call at all. Both receive only after their
// senders have closed the group.
TEST_P(Subgroups, SmallSendsAreBufferedWhateverTheReceiverDoes) {
  constexpr int kSends = 300;
  std::latch sent(1);
  Run([&](const Group& world) {
    const Group pair = **world.Split(world.rank() / 2);
    const Group other = **world.Split(world.rank() / 2);
    std::vector<int> x(16 << 10);
    if (pair.rank() == 0) {
      for (x[0] = 0; x[0] < kSends; ++x[0]) EXPECT_OK(pair.Send(Tensor::Of(x), 1));
      pair.Close();
    }
    if (world.rank() < 2) EXPECT_OK(other.Barrier());
    if (world.rank() == 2) sent.count_down();
    if (world.rank() == 3) sent.wait();
    for (int number = 0; pair.rank() == 1 && number < kSends; ++number) {
      EXPECT_OK(pair.Recv(Tensor::Of(x), 0).status());
      EXPECT_EQ(x[0], number);
    }
    if (pair.rank() == 1) {
      EXPECT_TRUE(FailedWith(pair.Recv(Tensor::Of(x), 0).status(), Code::kPeerFailed, {"left"}));
    }
    EXPECT_OK(world.Barrier());
  });
}

// In a grid, rank 3's going fails its row and its column. Rank 0 is in neither.
TEST_P(Subgroups, ShrinkingReachesARankThatWaitsInAnotherGroup) {
  Run([](const Group& world) {
    const Group row = **world.Split(world.rank() / 2);
    const Group column = **world.Split(world.rank() % 2);
    if (world.rank() == 3) return world.Close();
    Status status = row.Barrier();
    if (status.ok()) status = column.Barrier();
    EXPECT_TRUE(FailedWith(status, Code::kPeerFailed, {"left the group"}));
    if (world.rank() == 0) EXPECT_TRUE(FailedWith(status, Code::kPeerFailed, {"to shrink group"}));
    EXPECT_EQ(SumOfRanks(*world.Shrink()), 3);
    if (world.rank() < 2) EXPECT_EQ(SumOfRanks(row), 1);
  });
}

// Rank 2 leaves only once rank 1 is shrinking, and rank 0 waits for rank 1 only after that.
TEST_P(Subgroups, ACallThatAShrinkEndsNamesARankThatLeftAfterItBegan) {
  Run([](const Group& all) {
    if (all.rank() == 3) return;
    const Group world = *all.Subgroup({0, 1, 2});
    const Group pair = *all.Subgroup(all.rank() < 2 ? std::vector{0, 1} : std::vector{2});
    const Group signal = *all.Subgroup(all.rank() != 1 ? std::vector{0, 2} : std::vector{1});
    EXPECT_OK(world.Barrier());
    if (all.rank() == 2) {
      EXPECT_TRUE(FailedWith(world.Barrier(), Code::kCancelled, {"rank 1 is shrinking"}));
      return world.Close("it is tired");
    }
    if (all.rank() == 0) {
      EXPECT_TRUE(FailedWith(signal.Barrier(), Code::kPeerFailed, {"left the group"}));
      EXPECT_TRUE(FailedWith(pair.Barrier(), Code::kPeerFailed, {"to shrink", "it is tired"}));
    }
    EXPECT_EQ(SumOfRanks(*world.Shrink()), 1);
  });
}

TEST_P(Subgroups, ThreadsUseThemSideBySide) {
  Run([](const Group& world) {
    std::vector<std::jthread> threads;
    for (const std::size_t count : {1, 300, 400'000}) {
      threads.emplace_back([&world, count] {
        for (int round = 0; round < 10; ++round) {
          const Group group = *world.Subgroup({0, 1, 2, 3}, {std::to_string(count)});
          std::vector<int> x = PatternOf(world.rank(), count);
          EXPECT_OK(group.AllReduce(Tensor::Of(x)));
          EXPECT_TRUE(x == SumOfPatterns(4, count));
        }
      });
    }
  });
}

// Rank 0's calls cannot end before their callbacks are in place, since the others start after it.
TEST_P(Subgroups, CallbacksRunOnNoCallersThreadAndBeforeClosingEnds) {
  constexpr int kCalls = 200;
  std::latch in_place(1);
  Run([&](const Group& world) {
    const Group group = **world.Split(0);
    if (world.rank() != 0) in_place.wait();
    std::atomic<int> ran = 0;
    for (int call = 0; call < kCalls; ++call) {
      const Future<> future = group.BarrierAsync();
      if (world.rank() != 0) continue;
      future.OnReady([&, caller = std::this_thread::get_id()](const Status& /*status*/) {
        EXPECT_NE(std::this_thread::get_id(), caller);
        ++ran;
      });
    }
    if (world.rank() == 0) in_place.count_down();
    EXPECT_OK(group.Barrier());
    group.Close();
    EXPECT_EQ(ran, world.rank() == 0 ? kCalls : 0);
  });
}

}  // namespace
}  // namespace plait
