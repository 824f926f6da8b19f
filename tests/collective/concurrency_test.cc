// Many calls in flight, on real links.

#include <algorithm>
#include <latch>
#include <random>

#include "collective/job.h"

namespace plait {
namespace {

class Concurrency : public Jobs {};

INSTANTIATE_TEST_SUITE_P(, Concurrency,
                         testing::Values(Layout{{3}}, Layout{{1, 1}}, Layout{{1, 1, 1}},
                                         Layout{{1, 1, 1}, "tcp"}, Layout{{5, 4}},
                                         Layout{{1, 1, 1}, "ucx"}),
                         LayoutName);

std::size_t CountOf(std::size_t call) { return call % 25 == 0 ? 200000 + call : call * 37 % 3000; }

TEST_P(Concurrency, KeyedCallsMatchInAnyOrder) {
  Run([](const Group& world) {
    std::vector<std::size_t> order(300);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, std::mt19937(world.rank()));
    std::vector<std::vector<int>> data(order.size());
    std::vector<Future<>> futures;
    for (const std::size_t call : order) {
      data[call] = PatternOf(world.rank(), CountOf(call));
      futures.push_back(world.AllReduceAsync(Tensor::Of(data[call]), ReduceOp::kSum,
                                             {.key = "grad/" + std::to_string(call)}));
      if (futures.size() % 100 == 0) EXPECT_OK(world.Barrier());
    }
    for (const Future<>& future : futures) EXPECT_OK(future.Wait());
    for (const std::size_t call : order) {
      EXPECT_TRUE(data[call] == SumOfPatterns(world.size(), CountOf(call))) << call;
    }
  });
}

TEST_P(Concurrency, CallsOfOneKeyOrOfNoneRunInTheirOrder) {
  Run([](const Group& world) {
    for (const std::string key : {"", "again"}) {
      std::vector<std::uint64_t> x(20000, 1);
      std::uint64_t expected = 1;
      for (int call = 0; call < 30; ++call) {
        (void)world.AllReduceAsync(Tensor::Of(x), ReduceOp::kSum, {.key = key});
        expected *= world.size();
      }
      EXPECT_OK(world.Barrier({.key = key}));
      EXPECT_EQ(std::ranges::count(x, expected), 20000);
    }
  });
}

TEST_P(Concurrency, ThreadsMakeBlockingCallsSideBySide) {
  Run([](const Group& world) {
    std::vector<std::jthread> threads;
    for (const std::string key : {"", "a", "b", "c"}) {
      threads.emplace_back([&, key] {
        for (std::size_t call = 0; call < 60; ++call) {
          std::vector<int> x = PatternOf(world.rank(), CountOf(call));
          EXPECT_OK(world.AllReduce(Tensor::Of(x), ReduceOp::kSum, {.key = key}));
          EXPECT_TRUE(x == SumOfPatterns(world.size(), x.size()));
        }
      });
    }
  });
}

TEST_P(Concurrency, ACallEndsWithoutAWaiterAndDropsItsTensorFirst) {
  Run([](const Group& world) {
    auto owner = std::make_shared<std::vector<int>>(300000);
    const std::weak_ptr<void> watched = owner;
    std::latch ended(1);
    const Future<> future =
        world.AllReduceAsync({owner->data(), DType::kInt32, {300000}, {}, owner});
    owner.reset();
    future.OnReady([&](const Status& status) {
      EXPECT_OK(status);
      EXPECT_TRUE(watched.expired());
      ended.count_down();
    });
    ended.wait();
  });
}

TEST_P(Concurrency, ACallbackMayCallWaitAndClose) {
  Run([](const Group& world) {
    Promise<> through;
    const Future<> done = through.future();
    const Future<> first = world.BarrierAsync();
    const Future<> second = world.BarrierAsync();
    first.OnReady([&through, world, second](const Status& /*status*/) {
      EXPECT_OK(second.Wait());
      EXPECT_OK(world.Barrier());
      world.Close();
      through.Set({});
    });
    EXPECT_OK(done.Wait());
  });
}

// Rank 0's calls cannot end before its callback is in place, since the others start after it.
TEST_P(Concurrency, ACallbackThatBlocksHoldsUpNoCall) {
  std::latch in_place(1);
  Run([&](const Group& world) {
    if (world.rank() != 0) {
      in_place.wait();
      for (int call = 0; call < 3; ++call) EXPECT_OK(world.Barrier());
      return;
    }
    const auto block_on = [world](const Future<>& future, bool close) {
      const auto ended = std::make_shared<std::latch>(1);
      future.OnReady([=](const Status& /*status*/) {
        if (close) world.Close();
        ended->count_down();
      });
      ended->wait();
      EXPECT_OK(future.Wait());
    };
    const auto through = std::make_shared<std::latch>(1);
    const Future<> first = world.BarrierAsync();
    const Future<> earlier = world.BarrierAsync();
    first.OnReady([=](const Status& /*status*/) {
      block_on(earlier, false);
      block_on(world.BarrierAsync(), true);
      through->count_down();
    });
    in_place.count_down();
    through->wait();
  });
}

// Blocking calls take the short way, and must get on with those that do not.
TEST_P(Concurrency, BlockingAndAsynchronousRanksGetTheSameBits) {
  Run([](const Group& world) {
    std::mt19937 random(world.rank());
    for (int call = 0; call < 1000; ++call) {
      std::vector<float> x(call % 40, std::normal_distribution<float>()(random));
      std::vector<float> keyed = x;
      EXPECT_OK(random() % 3 == 0 ? world.AllReduceAsync(Tensor::Of(x), ReduceOp::kMean).Wait()
                                  : world.AllReduce(Tensor::Of(x), ReduceOp::kMean));
      if (call % 7 != 0) continue;
      EXPECT_OK(world.AllReduce(Tensor::Of(keyed), ReduceOp::kMean, {.key = "k"}));
      EXPECT_EQ(x, keyed);
    }
  });
}

TEST_P(Concurrency, AWaitThatTimesOutLeavesTheCallRunning) {
  std::latch timed_out(1);
  Run([&](const Group& world) {
    std::vector<int> x = PatternOf(world.rank(), 10);
    if (world.rank() != 0) timed_out.wait();
    const Future<> future = world.AllReduceAsync(Tensor::Of(x));
    if (world.rank() == 0) {
      EXPECT_FALSE(future.WaitFor(std::chrono::milliseconds(10)));
      timed_out.count_down();
    }
    EXPECT_OK(future.Wait());
    EXPECT_EQ(x, SumOfPatterns(world.size(), 10));
  });
}

TEST(SeveralGroups, DoNotWaitForEachOther) {
  const std::vector<Group> a = *InitDevices(2);
  const std::vector<Group> b = *InitDevices(2, {.transport = "shm"});
  std::array<std::array<int, 1>, 4> x = {{{1}, {2}, {10}, {20}}};
  const Future<> a0 = a[0].AllReduceAsync(Tensor::Of(x[0]));
  const Future<> b1 = b[1].AllReduceAsync(Tensor::Of(x[3]));
  EXPECT_OK(b[0].AllReduce(Tensor::Of(x[2])));
  EXPECT_OK(b1.Wait());
  EXPECT_FALSE(a0.ready());
  EXPECT_OK(a[1].AllReduce(Tensor::Of(x[1])));
  EXPECT_OK(a0.Wait());
  EXPECT_EQ(x, (std::array<std::array<int, 1>, 4>{{{3}, {3}, {30}, {30}}}));
}

}  // namespace
}  // namespace plait
