// Failures on real links. Those that need a process to die are in the Python tests.

#include <algorithm>
#include <latch>

#include "collective/job.h"

namespace plait {
namespace {

using std::chrono::milliseconds;

class Failures : public Jobs {
 protected:
  // Rank 1 makes the odd call, and all others the usual one.
  using Caller = std::function<Status(const Group&, bool odd)>;
  static void ExpectMismatch(const Caller& call, std::initializer_list<std::string_view> words) {
    Run([&](const Group& world) {
      const Status status = call(world, world.rank() == 1);
      EXPECT_TRUE(FailedWith(status, Code::kMismatch, words));
      EXPECT_TRUE(FailedWith(status, Code::kMismatch, {"rank 1 disagrees"}));
      EXPECT_EQ(RanksOf(status), std::vector{1});
    });
  }
};

INSTANTIATE_TEST_SUITE_P(, Failures,
                         testing::Values(Layout{{3}}, Layout{{1, 1, 1}}, Layout{{1, 1, 1}, "tcp"},
                                         Layout{{3, 3}, "tcp"}, Layout{{5, 5}},
                                         Layout{{1, 1, 1}, "ucx"}),
                         LayoutName);

TEST_P(Failures, AnotherLengthNamesTheRankAndLeavesTheData) {
  for (const std::size_t odd_count : {0, 9, 1000000}) {
    ExpectMismatch(
        [&](const Group& world, bool odd) {
          std::vector<float> x(odd ? odd_count : 8, 1);
          Status status = world.AllReduce(Tensor::Of(x));
          EXPECT_EQ(std::ranges::count(x, 1), std::ssize(x));
          EXPECT_EQ(world.Barrier().code(), Code::kMismatch);
          return status;
        },
        {"all_reduce #1 on group \"world\"", "the length", "of 8 float32 with sum"});
  }
}

TEST_P(Failures, AnotherKindTypeOperatorRootOrAlgorithmNamesTheRank) {
  const auto with_data = [](auto call) {
    return [call](const Group& world, bool odd) {
      std::array<int, 8> x = {};
      return call(world, odd, Tensor::Of(x));
    };
  };
  ExpectMismatch(with_data([](const Group& world, bool odd, const Tensor& x) {
                   return odd ? world.Broadcast(x, 1) : world.AllReduce(x);
                 }),
                 {"the kind of call", "broadcast of 8 int32 from root 1"});
  ExpectMismatch(with_data([](const Group& world, bool odd, const Tensor& x) {
                   return world.AllReduce(odd ? Tensor(x.data(), DType::kFloat32, {8}) : x);
                 }),
                 {"the type", "int32", "float32"});
  ExpectMismatch(with_data([](const Group& world, bool odd, const Tensor& x) {
                   return world.AllReduce(x, odd ? ReduceOp::kMax : ReduceOp::kSum);
                 }),
                 {"the operator", "max"});
  ExpectMismatch(with_data([](const Group& world, bool odd, const Tensor& x) {
                   return world.Broadcast(x, odd ? 1 : 0);
                 }),
                 {"the root", "from root 0", "from root 1"});
  ExpectMismatch(with_data([](const Group& world, bool odd, const Tensor& x) {
                   return world.AllReduce(x, ReduceOp::kSum, {.subdivisions = odd ? 3 : 2});
                 }),
                 {"3 subdivisions"});
}

TEST_P(Failures, TwoRootsAndARankWithNothingToSendAreFoundWhoeverCallsFirst) {
  for (const bool odd_first : {true, false}) {
    for (const bool two_roots : {true, false}) {
      std::latch started(odd_first ? 1 : Size() - 1);
      ExpectMismatch(
          [&](const Group& world, bool odd) {
            if (odd != odd_first) started.wait();
            std::vector<int> x(odd && !two_roots ? 0 : 8);
            const Future<> call = world.BroadcastAsync(Tensor::Of(x), odd || !two_roots ? 1 : 0);
            if (odd == odd_first) started.count_down();
            return call.Wait();
          },
          {two_roots ? "from root 1  <--" : "of 0 int32 from root 1  <--"});
    }
  }
}

TEST_P(Failures, AKeyedMismatchComparesShapesAndEndsOnlyItsKey) {
  ExpectMismatch(
      [](const Group& world, bool odd) {
        std::array<int, 6> x = {};
        const Tensor tensor(x.data(), DType::kInt32, odd ? Dims{3, 2} : Dims{2, 3});
        Status status = world.AllReduce(tensor, ReduceOp::kSum, {.key = "w"});
        EXPECT_EQ(world.Barrier({.key = "w"}).code(), Code::kMismatch);
        EXPECT_OK(world.Barrier({.key = "other"}));
        EXPECT_OK(world.AllReduce(tensor));
        return status;
      },
      {"all_reduce \"w\"", "(3, 2)", "(2, 3)"});
}

TEST_P(Failures, ACallThatIsInvalidEverywhereIsNamedAndEndsNothing) {
  Run([](const Group& world) {
    std::array<float, 4> data = {};
    const Tensor x = Tensor::Of(data);
    const auto invalid = [](const Status& status, std::initializer_list<std::string_view> words) {
      EXPECT_TRUE(FailedWith(status, Code::kInvalidArgument, words));
    };
    invalid(world.AllReduce(Tensor::Of(std::as_const(data))), {"read-only"});
    invalid(world.Broadcast(x, 99), {"root 99"});
    invalid(world.BroadcastAsync(x, -1).Wait(), {"root -1"});
    invalid(world.AllReduce(x, ReduceOp::kBitXor), {"float32", "bxor", "sum, mean"});
    invalid(world.AllReduce({data.data(), DType::kFloat32, {4}, {0}}), {"overlap"});
    invalid(world.AllReduce({data.data(), DType::kFloat32, {-4}}), {"negative"});
    invalid(world.AllGather(x, x), {"output"});
    invalid(world.AllReduce(x, ReduceOp::kSum, {.algorithm = Algorithm::kTree}), {"tree", "ring"});
    invalid(world.AllReduce(x, ReduceOp::kSum, {.subdivisions = 65}), {"65", "64"});
    invalid(world.Barrier({.key = std::string(1025, 'k')}), {"1025", "1024"});
    invalid(world.Barrier({.timeout = Duration::zero()}), {"timeout"});
    EXPECT_OK(world.AllReduce(x));
  });
}

TEST_P(Failures, ACallThatIsInvalidOnOneRankReachesTheOthersWhetherItStaysOrLeaves) {
  for (const bool stays : {true, false}) {
    Run([&](const Group& world) {
      std::array<float, 4> x = {};
      if (world.rank() == 1) {
        EXPECT_EQ(world.AllReduce(Tensor::Of(std::as_const(x))).code(), Code::kInvalidArgument);
        if (stays) EXPECT_EQ(world.Barrier().code(), Code::kMismatch);
      } else {
        EXPECT_TRUE(FailedWith(world.AllReduce(Tensor::Of(x)), Code::kMismatch,
                               {"rank 1 made an invalid call", "read-only"}));
      }
    });
  }
}

TEST_P(Failures, ARankThatLeavesIsNamedButItsLastCallSucceeds) {
  Run([](const Group& world) {
    std::vector<int> x = PatternOf(world.rank(), 300000);
    EXPECT_OK(world.AllReduce(Tensor::Of(x)));
    EXPECT_TRUE(x == SumOfPatterns(world.size(), x.size()));
    if (world.rank() == 0) {
      world.Close("it is bored");
      EXPECT_TRUE(FailedWith(world.Barrier(), Code::kFailedPrecondition, {"closed"}));
      return;
    }
    const Status status = world.AllReduce(Tensor::Of(x));
    EXPECT_TRUE(
        FailedWith(status, Code::kPeerFailed, {"rank 0 (host", "after call #1: it is bored"}));
    EXPECT_EQ(RanksOf(status), std::vector{0});
  });
}

TEST_P(Failures, AnAbortReachesEveryCallInFlightButNotThoseBeforeIt) {
  Run([](const Group& world) {
    EXPECT_OK(world.Barrier());
    if (world.rank() == 2) world.Abort("no more data");
    const Future<> keyed = world.BarrierAsync({.key = "k"});
    for (const Status& status : {world.Barrier(), keyed.Wait()}) {
      EXPECT_TRUE(FailedWith(status, Code::kCancelled, {"rank 2 aborted the group: no more data"}));
    }
  });
}

TEST_P(Failures, ADeadlineNamesTheLateRankWhichThenFailsAtOnce) {
  Run([&](const Group& world) {
    // Rank 1 is late until it has heard of the abort, which ends a call that nobody else makes.
    const Future<> first = world.rank() == 1  ? world.BarrierAsync({.key = "alone"})
                           : world.rank() > 1 ? world.BarrierAsync()
                                              : Future<>::Ready({});
    // Rank 0 starts its clock only once all others are past this.
    std::array<int, 1> x = {};
    EXPECT_OK(world.rank() == 0 ? Status() : world.Send(Tensor::Of(x), 0));
    for (int other = 1; world.rank() == 0 && other < world.size(); ++other) {
      EXPECT_OK(world.Recv(Tensor::Of(x), other).status());
    }
    if (world.rank() == 1) EXPECT_FALSE(first.Wait().ok());
    const Status status =
        world.rank() > 1 ? first.Wait() : world.Barrier({.timeout = milliseconds(50)});
    EXPECT_TRUE(
        FailedWith(status, Code::kDeadlineExceeded, {"rank 0 reached its timeout of 0.05 s"}));
    EXPECT_TRUE(
        FailedWith(status, Code::kDeadlineExceeded, {"rank 1 (host", "in barrier \"alone\"  <--"}));
    EXPECT_EQ(RanksOf(status), std::vector{1});
  });
}

TEST_P(Failures, CancellingAKeyedCallEndsOnlyItsKey) {
  Run([](const Group& world) {
    const CancellationScope scope;
    if (world.rank() == 0) {
      const Future<> future = world.BarrierAsync({.key = "a"});
      const Future<> scoped = world.BarrierAsync({.key = "b", .cancellation = scope.Child()});
      future.Cancel();
      scope.Cancel();
      EXPECT_EQ(future.Wait().code(), Code::kCancelled);
      EXPECT_EQ(scoped.Wait().code(), Code::kCancelled);
      EXPECT_EQ(world.Barrier({.key = "c", .cancellation = scope}).code(), Code::kCancelled);
    }
    EXPECT_OK(world.Barrier());
    std::array<int, 1> x = {};
    const Status status = world.AllReduce(Tensor::Of(x), ReduceOp::kSum, {.key = "c"});
    EXPECT_TRUE(FailedWith(status, Code::kCancelled, {"rank 0 cancelled barrier \"c\""}));
    EXPECT_OK(world.Barrier());
  });
}

// The rank that cancels at once spoils or frees what its peers may still be reading.
TEST_P(Failures, ACallCancelledMidwayIsRightOrFailsAndThenWritesNothing) {
  Run([](const Group& world) {
    constexpr std::int64_t kCount = 400000;
    const std::vector<int> own = PatternOf(world.rank(), kCount);
    const std::vector<int> sum = SumOfPatterns(world.size(), kCount);
    for (int round = 0; round < 30; ++round) {
      std::vector<int> plain(kCount);
      const Tensor x = round % 2 == 0 ? *Tensor::Empty(DType::kInt32, {kCount}) : Tensor::Of(plain);
      std::ranges::copy(own, x.elements<int>().begin());
      ASSERT_OK(world.Barrier());
      const Future<> future =
          world.AllReduceAsync(x, ReduceOp::kSum, {.key = std::to_string(round)});
      if (world.rank() == round % world.size() &&
          !future.WaitFor(std::chrono::microseconds(100 * round))) {
        future.Cancel();
      }
      const Status status = future.Wait();
      EXPECT_TRUE(status.ok() ? std::ranges::equal(x.elements<int>(), sum)
                              : status.code() == Code::kCancelled);
      std::ranges::fill(x.elements<int>(), -1);
      ASSERT_OK(world.Barrier());
      EXPECT_EQ(std::ranges::count(x.elements<int>(), -1), kCount);
    }
  });
}

TEST_P(Failures, ClosingEndsCallsInFlightOnBothSides) {
  std::latch closed(1);
  Run([&](const Group& world) {
    if (world.rank() == 2) {
      closed.wait();
    } else if (world.rank() == 1) {
      const std::vector<Future<>> futures = {world.BarrierAsync(),
                                             world.BarrierAsync({.key = "k"})};
      world.Close();
      for (const Future<>& future : futures) EXPECT_TRUE(future.ready() && !future.Wait().ok());
      closed.count_down();
    }
    if (world.rank() == 1) return;
    std::array<int, 1> x = {};
    EXPECT_TRUE(FailedWith(world.AllReduce(Tensor::Of(x)), Code::kPeerFailed,
                           {"rank 1 (", "left the group"}));
  });
}

TEST(Joining, NamesWhoIsMissingOrDisagrees) {
  const std::shared_ptr<Store> store = MakeMemoryStore();
  const Status late =
      Init({.timeout = milliseconds(20), .store = store, .rank = 1, .size = 3}).status();
  EXPECT_TRUE(FailedWith(late, Code::kDeadlineExceeded, {"rank 0 and rank 2 of 3"}));
  EXPECT_TRUE(FailedWith(Init({.store = store, .rank = 0, .size = 2}).status(), Code::kMismatch,
                         {"rank 1 was started for a job of 3"}));
  EXPECT_TRUE(FailedWith(Init({.store = store, .rank = 0, .size = 2}).status(), Code::kMismatch,
                         {"two processes claim to be rank 0"}));
}

TEST(Joining, ARankThatIsInterruptedTellsThoseWhoWaitAndThoseWhoFindItGone) {
  const std::shared_ptr<Store> store = MakeMemoryStore();
  const Status gone =
      Init({.store = store, .rank = 0, .size = 3, .interrupted = [] { return true; }}).status();
  EXPECT_EQ(gone.code(), Code::kCancelled);
  EXPECT_TRUE(FailedWith(Init({.store = store, .rank = 1, .size = 3}).status(), Code::kCancelled,
                         {"rank 0 was interrupted"}));
  EXPECT_TRUE(FailedWith(Init({.store = store, .rank = 2, .size = 3}).status(), Code::kPeerFailed,
                         {"cannot be reached"}));
}

TEST(Joining, RefusesBadOptions) {
  EXPECT_TRUE(FailedWith(InitDevices(0).status(), Code::kInvalidArgument, {"devices"}));
  EXPECT_TRUE(
      FailedWith(Init({.transport = "ox"}).status(), Code::kInvalidArgument, {"ox", "shm"}));
  EXPECT_TRUE(
      FailedWith(Init({.rank = 2, .size = 2}).status(), Code::kInvalidArgument, {"rank 2"}));
}

}  // namespace
}  // namespace plait
