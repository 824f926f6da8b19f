#include "base/completion_executor.h"

#include <filesystem>
#include <latch>
#include <numeric>

#include "status_matchers.h"

namespace plait {
namespace {

class CompletionExecutorTest : public testing::Test {
 protected:
  explicit CompletionExecutorTest(Duration longest_turn = std::chrono::hours(1))
      : executor(std::make_shared<CompletionExecutor>(longest_turn, longest_turn)) {
    EXPECT_OK(executor->Start());
  }
  ~CompletionExecutorTest() override { executor->Stop(true); }

  const std::shared_ptr<CompletionExecutor> executor;
  const std::shared_ptr<CompletionExecutor::Queue> queue =
      std::make_shared<CompletionExecutor::Queue>(executor);
};

TEST_F(CompletionExecutorTest, CallbacksRunOneAtATimeInTheOrderOfSendingOff) {
  std::vector<int> order;
  std::vector<std::function<void()>> wrapped;
  for (int number = 999; number >= 0; --number)
    wrapped.push_back(queue->Wrap([&order, number] { order.push_back(number); }));
  for (; !wrapped.empty(); wrapped.pop_back()) wrapped.back()();
  queue->AwaitIdle();
  std::vector<int> expected(1000);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(order, expected);
}

TEST_F(CompletionExecutorTest, ACallbackForFailureRunsOnlyThenAndNotInsideSet) {
  for (const bool fails : {false, true}) {
    Promise<> promise({}, 0, queue);
    const Future<> future = promise.future();
    std::vector<bool> on_executor;
    const auto note = [&] { on_executor.push_back(CompletionExecutor::InCallback()); };
    future.OnFailure(note);
    promise.Set(fails ? Status(Code::kCancelled, "by the test") : Status());
    queue->AwaitIdle();
    future.OnFailure(note);
    EXPECT_EQ(on_executor, fails ? std::vector({true, false}) : std::vector<bool>());
  }
}

TEST_F(CompletionExecutorTest, ACallbackMayWaitForOneThatItHasAdded) {
  bool through = false;
  std::latch inner(1);
  queue->Wrap([&] {
    queue->Wrap([&] { inner.count_down(); })();
    inner.wait();
    through = CompletionExecutor::InCallback();
  })();
  queue->AwaitIdle();
  EXPECT_TRUE(through);
}

TEST_F(CompletionExecutorTest, OneThatIsSentOffAfterTheEndStillRuns) {
  bool ran = false;
  const std::function<void()> late = queue->Wrap([&] { ran = true; });
  executor->Stop(true);
  late();
  EXPECT_TRUE(ran);
}

class ImpatientCompletionExecutorTest : public CompletionExecutorTest {
 protected:
  ImpatientCompletionExecutorTest() : CompletionExecutorTest(std::chrono::milliseconds(1)) {}
};

TEST_F(ImpatientCompletionExecutorTest, CallbacksMayWaitForLaterOnes) {
  std::latch all(5);
  for (int number = 0; number < 5; ++number) queue->Wrap([&] { all.arrive_and_wait(); })();
  queue->AwaitIdle();
  EXPECT_TRUE(all.try_wait());
}

TEST_F(ImpatientCompletionExecutorTest, ThreadsForCallbacksThatBlockedEndAgain) {
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const auto before = threads();
  std::latch all(9);
  std::latch counted(1);
  for (int number = 0; number < 8; ++number) {
    queue->Wrap([&] {
      all.arrive_and_wait();
      counted.wait();
    })();
  }
  all.arrive_and_wait();
  EXPECT_GT(threads(), before);
  counted.count_down();
  queue->AwaitIdle();
  const TimePoint until = SystemClock().Now() + std::chrono::seconds(30);
  while (threads() > before && SystemClock().Now() < until) std::this_thread::yield();
  EXPECT_LE(threads(), before);
}

}  // namespace
}  // namespace plait
