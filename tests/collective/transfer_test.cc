// Sends and receives, on real links.

#include <algorithm>
#include <set>

#include "collective/job.h"

namespace plait {
namespace {

class Transfers : public Jobs {};

INSTANTIATE_TEST_SUITE_P(, Transfers,
                         testing::Values(Layout{{3}}, Layout{{1, 1, 1}}, Layout{{1, 1, 1}, "tcp"},
                                         Layout{{5, 5}}, Layout{{1, 1, 1}, "ucx"}),
                         LayoutName);

constexpr std::size_t kCounts[] = {0, 1, 16384, 16385, 700001};

TEST_P(Transfers, KeepTheirOrderWithinATagAndNotAcrossTags) {
  Run([](const Group& world) {
    const int next = world.size() == 3 ? 1 : 3;
    const int to = (world.rank() + next) % world.size();
    const int from = (world.rank() + world.size() - next) % world.size();
    std::vector<std::vector<int>> kept;
    std::vector<Future<>> sends;
    for (const int tag : {7, -1}) {
      for (const std::size_t count : kCounts) {
        sends.push_back(world.SendAsync(
            Tensor::Of(kept.emplace_back(PatternOf(world.rank() + tag, count))), to, tag));
      }
    }
    EXPECT_OK(world.Barrier());
    for (const int tag : {-1, 7}) {
      for (const std::size_t count : kCounts) {
        std::vector<int> x(count);
        EXPECT_OK(world.Recv(Tensor::Of(x), from, tag).status());
        EXPECT_TRUE(x == PatternOf(from + tag, count));
      }
    }
    for (const Future<>& send : sends) EXPECT_OK(send.Wait());
  });
}

TEST_P(Transfers, MatchTheOldestReceiveWhetherOrNotItNamesItsSource) {
  Run([](const Group& world) {
    constexpr std::array kSources = {kAnySource, 0, kAnySource, 0, 0, kAnySource};
    for (const bool posted_first : {true, false}) {
      std::array<std::array<int, 1>, kSources.size()> got = {};
      std::vector<Future<int>> receives;
      const auto post = [&] {
        for (std::size_t i = 0; world.rank() == 1 && i < got.size(); ++i) {
          world.RecvAsync({}, kSources[i], 5).Cancel();
          receives.push_back(world.RecvAsync(Tensor::Of(got[i]), kSources[i], 4));
        }
      };
      if (posted_first) post();
      EXPECT_OK(world.Barrier());
      for (std::array x = {0}; world.rank() == 0 && x[0] < std::ssize(got); ++x[0])
        EXPECT_OK(world.Send(Tensor::Of(x), 1, 4));
      EXPECT_OK(world.Barrier());
      if (!posted_first) post();
      for (int i = 0; const Future<int>& receive : receives) {
        EXPECT_OK(receive.Wait().status());
        EXPECT_EQ(got[i][0], i);
        ++i;
      }
    }
    EXPECT_OK(world.Barrier());
  });
}

TEST_P(Transfers, WaitOnceTheReceiverHoldsItsLimitAndNoLongerAfterwards) {
  Run([](const Group& world) {
    constexpr int kFitting = (64 << 20) / ((64 << 10) + 256);
    std::vector<int> x(16384);
    for (int round = 0; round < 2; ++round) {
      std::vector<Future<>> late;
      if (world.rank() == 0) {
        for (x[0] = 0; x[0] < kFitting - 20 * round; ++x[0])
          EXPECT_OK(world.Send(Tensor::Of(x), 1));
        if (round == 0) late = {world.SendAsync(Tensor::Of(x), 1)};
      }
      EXPECT_OK(world.Barrier());
      for (const Future<>& send : late) EXPECT_FALSE(send.ready());
      EXPECT_OK(world.Barrier());
      for (int i = 0; world.rank() == 1 && i < (round == 0 ? kFitting + 1 : kFitting - 20); ++i) {
        EXPECT_OK(world.Recv(Tensor::Of(x), 0).status());
        EXPECT_EQ(x[0], i);
      }
      for (const Future<>& send : late) EXPECT_OK(send.Wait());
      EXPECT_OK(world.Barrier());
    }
  });
}

// The senders drop their futures and leave at once.
TEST_P(Transfers, ComeFromAnySourceUntilNoneIsLeft) {
  Run([](const Group& world) {
    for (const std::int64_t count : {2, 100000}) {
      const auto x = std::make_shared<std::vector<int>>(count, world.rank());
      const Tensor tensor(x->data(), DType::kInt32, {count}, {}, x);
      if (world.rank() != 0) (void)world.SendAsync(tensor, 0, static_cast<int>(count));
      std::set<int> sources;
      for (int i = 1; world.rank() == 0 && i < world.size(); ++i) {
        const Result<int> source =
            world.RecvAsync(tensor, kAnySource, static_cast<int>(count)).Wait();
        ASSERT_OK(source.status());
        EXPECT_TRUE(sources.insert(*source).second && std::ranges::count(*x, *source) == count);
      }
    }
    if (world.rank() != 0) return;
    EXPECT_TRUE(FailedWith(world.Recv({}, kAnySource).status(), Code::kPeerFailed, {"left"}));
  });
}

TEST_P(Transfers, GoOnBetweenTheRanksThatRemain) {
  Run([](const Group& world) {
    if (world.rank() > 1) return;
    EXPECT_TRUE(
        FailedWith(world.Recv({}, 2).status(), Code::kPeerFailed, {"recv from rank 2", "left"}));
    std::array x = {world.rank()};
    EXPECT_OK(world.Send(Tensor::Of(x), 1 - world.rank()));
    EXPECT_OK(world.Recv(Tensor::Of(x), 1 - world.rank()).status());
    EXPECT_EQ(x[0], 1 - world.rank());
  });
}

TEST_P(Transfers, AMismatchIsReportedToAll) {
  Run([](const Group& world) {
    std::vector<float> x(world.rank() == 0 ? 100000 : 5);
    const Status status = world.rank() == 0   ? world.Send(Tensor::Of(x), 1)
                          : world.rank() == 1 ? world.Recv(Tensor::Of(x), 0).status()
                                              : world.Barrier();
    EXPECT_TRUE(FailedWith(status, Code::kMismatch, {"rank 0 sent 100000 float32", "expected 5"}));
  });
}

TEST_P(Transfers, AShorterMessageCanFillTheStartOfAStridedTensor) {
  Run([](const Group& world) {
    std::array<int, 6> x = {1, 2, 3, 4, 5, 6};
    const std::array<unsigned, 2> sent = {8, 9};
    if (world.rank() == 0) EXPECT_OK(world.Send(Tensor::Of(sent), 1));
    if (world.rank() != 1) return;
    EXPECT_OK(world.Recv({x.data(), DType::kInt32, {3}, {8}}, 0, 0, {.compare_bytes_only = true})
                  .status());
    EXPECT_EQ(x, (std::array{8, 2, 9, 4, 5, 6}));
  });
}

TEST_P(Transfers, ACancelledReceiveAndInvalidCallsEndNothing) {
  Run([](const Group& world) {
    const Future<int> receive = world.RecvAsync({}, kAnySource);
    receive.Cancel();
    EXPECT_EQ(receive.Wait().status().code(), Code::kCancelled);
    EXPECT_TRUE(FailedWith(world.Send({}, world.rank()), Code::kInvalidArgument, {"itself"}));
    EXPECT_TRUE(FailedWith(world.Send({}, -1), Code::kInvalidArgument, {"destination -1"}));
    EXPECT_OK(world.Barrier());
  });
}

TEST_P(Transfers, RanksThatAllLeaveWithUnwantedSendsDoNotWaitForEachOther) {
  std::vector<int> large(100000);
  Run([&](const Group& world) {
    const Future<> send = world.SendAsync(Tensor::Of(large), (world.rank() + 1) % world.size());
    world.Close();
    EXPECT_TRUE(FailedWith(send.Wait(), Code::kPeerFailed, {"left"}));
  });
}

}  // namespace
}  // namespace plait
