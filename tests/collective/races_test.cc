// The ways in which a call can end, run against each other.

#include <atomic>
#include <deque>
#include <latch>

#include "collective/job.h"

namespace plait {
namespace {

using std::chrono::microseconds;

class Races : public Jobs {};

INSTANTIATE_TEST_SUITE_P(, Races,
                         testing::Values(Layout{{3}}, Layout{{1, 1, 1}}, Layout{{1, 1, 1}, "tcp"},
                                         Layout{{3, 3}, "tcp"}, Layout{{1, 1, 1}, "ucx"}),
                         LayoutName);

// A tensor whose owner shows when the library has let go of it, and the count of its call's ends.
class Watched {
 public:
  template <typename Start>
  Watched(std::int64_t count, Start start) : data_(std::make_shared<std::vector<int>>(count, 1)) {
    const auto future = start(Tensor(data_->data(), DType::kInt32, {count}, {}, data_));
    future.OnReady([this](const auto& outcome) {
      if constexpr (requires { outcome.status(); }) {
        status_ = outcome.status();
      } else {
        status_ = outcome;
      }
      EXPECT_EQ(++ends_, 1);
      ended_.count_down();
    });
  }

  Status Wait() {
    ended_.wait();
    EXPECT_EQ(data_.use_count(), 1);
    return status_;
  }
  int last() const { return data_->back(); }

 private:
  const std::shared_ptr<std::vector<int>> data_;
  Status status_;
  std::atomic<int> ends_ = 0;
  std::latch ended_{1};
};

TEST_P(Races, EveryEarlyExitEndsTheCallOnceAndKeepsNothing) {
  Run([](const Group& world) {
    const auto code = [&](const CallOptions& options, int root = 0) {
      return Watched(4, [&](const Tensor& x) { return world.BroadcastAsync(x, root, options); })
          .Wait()
          .code();
    };
    const CancellationScope cancelled;
    cancelled.Cancel();
    EXPECT_EQ(code({}, -1), Code::kInvalidArgument);
    EXPECT_EQ(code({.key = std::string(2000, 'k')}), Code::kInvalidArgument);
    EXPECT_EQ(code({.algorithm = Algorithm::kRing}), Code::kInvalidArgument);
    EXPECT_EQ(code({.key = "k", .cancellation = cancelled}), Code::kCancelled);
    EXPECT_EQ(code({.key = "k"}), Code::kCancelled);
    EXPECT_OK(world.Barrier());
    world.Abort("");
    EXPECT_EQ(code({}), Code::kCancelled);
    world.Close();
    EXPECT_EQ(code({}), Code::kFailedPrecondition);
  });
}

TEST_P(Races, SuccessADeadlineAndACancellationComeInAnyOrder) {
  Run([](const Group& world) {
    for (int round = 0; round < 100; ++round) {
      const CancellationScope scope;
      const CallOptions options = {.key = std::to_string(round),
                                   .timeout = microseconds(1 + round % 10 * 200),
                                   .cancellation = scope};
      const std::jthread canceller([&] {
        if (round % 7 == world.rank()) scope.Cancel();
      });
      Watched call(round % 2 == 0 ? 1 : 30000, [&](const Tensor& x) {
        return world.AllReduceAsync(x, ReduceOp::kSum, options);
      });
      const Code code = call.Wait().code();
      EXPECT_TRUE(code == Code::kOk ? call.last() == world.size()
                                    : code == Code::kCancelled || code == Code::kDeadlineExceeded);
      ASSERT_OK(world.Barrier());
    }
  });
}

TEST_P(Races, ACancellationMayEndTheCallWhoseCallbackDestroysTheGroupAndTheScope) {
  Run([](const Group& world) {
    auto group = std::make_shared<std::optional<Group>>(*world.Split(0));
    EXPECT_OK(world.Barrier());
    auto scope = std::make_shared<CancellationScope>();
    const CancellationScope outer = *scope;
    std::latch destroyed(1);
    (*group)
        ->RecvAsync(Tensor(), kAnySource, 0, {.cancellation = outer})
        .OnReady([&](const Result<int>& source) {
          EXPECT_FALSE(source.ok());
          group.reset();
          scope.reset();
          destroyed.count_down();
        });
    outer.Cancel();
    destroyed.wait();
  });
}

// Every rank leaves as soon as it has failed, which is news of its own.
TEST_P(Races, TheCauseComesAheadOfItsEffects) {
  for (int round = 0; round < 10; ++round) {
    Run([&](const Group& world) {
      if (world.rank() == round % world.size()) world.Abort("the root cause");
      EXPECT_TRUE(FailedWith(world.Barrier(), Code::kCancelled, {"the root cause"}));
      world.Close("an effect");
    });
  }
}

TEST_P(Races, NoSendOrReceiveIsStrandedByAnAbort) {
  for (int round = 0; round < 10; ++round) {
    Run([&](const Group& world) {
      const int next = (world.rank() + 1) % world.size();
      std::jthread aborter;
      std::deque<Watched> calls;
      for (int tag = 0; tag < 10; ++tag) {
        if (tag == round && world.rank() == 0) aborter = std::jthread([&] { world.Abort(""); });
        calls.emplace_back(20000, [&](const Tensor& x) { return world.SendAsync(x, next, tag); });
        calls.emplace_back(1, [&](const Tensor& x) { return world.RecvAsync(x, next, -1); });
      }
      for (Watched& call : calls) EXPECT_EQ(call.Wait().code(), Code::kCancelled);
    });
  }
}

TEST_P(Races, ClosingInTheMiddleOfCallsEndsThemAllAndLeavesNothing) {
  Run([](const Group& world) {
    std::deque<Watched> calls;
    for (const char* key : {"", "", "a", "b"}) {
      calls.emplace_back(500000, [&](const Tensor& x) {
        return world.AllReduceAsync(x, ReduceOp::kSum, {.key = key});
      });
    }
    (void)calls[0].Wait();
    world.Close();
    for (Watched& call : calls) EXPECT_TRUE(!call.Wait().ok() || call.last() == world.size());
  });
}

TEST_P(Races, AnInputThatTwoCallsReadAtOnceStaysAsItWas) {
  Run([](const Group& world) {
    const std::vector<int> input = PatternOf(world.rank(), 200000);
    std::vector<int> a(input.size());
    std::vector<int> b(input.size());
    const Future<> ring = world.AllReduceAsync(Tensor::Of(input), Tensor::Of(a), ReduceOp::kSum,
                                               {.key = "a", .algorithm = Algorithm::kRing});
    EXPECT_OK(world.AllReduce(Tensor::Of(input), Tensor::Of(b)));
    EXPECT_OK(ring.Wait());
    EXPECT_TRUE(a == SumOfPatterns(world.size(), input.size()) && a == b);
    EXPECT_TRUE(input == PatternOf(world.rank(), input.size()));
  });
}

}  // namespace
}  // namespace plait
