#include "plait/future.h"

#include <latch>
#include <thread>

#include "plait/cancellation.h"
#include "status_matchers.h"

namespace plait {
namespace {

TEST(Future, CallbacksRunOnceBeforeAndAfterTheOutcome) {
  Promise<int> promise;
  const Future<int> future = promise.future();
  int sum = 0;
  future.OnReady([&](const Result<int>& value) { sum += *value; });
  EXPECT_FALSE(future.WaitFor(Duration::zero()));
  promise.Set(3);
  future.OnReady([&](const Result<int>& value) { sum += 10 * *value; });
  EXPECT_EQ(sum, 33);
  EXPECT_EQ(*future.Wait(), 3);
}

TEST(Future, ADroppedPromiseIsAnError) {
  const Future<> future = Promise<>().future();
  EXPECT_TRUE(FailedWith(future.Wait(), Code::kInternal, {"dropped"}));
}

TEST(Future, ACallbackMayDestroyThePromise) {
  auto promise = std::make_unique<Promise<>>();
  promise->future().OnReady([&](const Status& /*status*/) { promise.reset(); });
  promise->Set({});
  EXPECT_EQ(promise, nullptr);
}

TEST(Future, WakesAWaiterOnAnotherThread) {
  for (int round = 0; round < 200; ++round) {
    Promise<int> promise;
    const Future<int> future = promise.future();
    const std::jthread setter([&] { promise.Set(round); });
    EXPECT_EQ(*future.Wait(), round);
  }
}

TEST(Cancellation, GoesDownTheTreeAndNeverUp) {
  const CancellationScope parent;
  const CancellationScope child = parent.Child();
  const CancellationScope grandchild = child.Child();
  const CancellationScope sibling = parent.Child();
  child.Cancel();
  EXPECT_TRUE(grandchild.cancelled());
  EXPECT_FALSE(parent.cancelled() || sibling.cancelled());
  parent.Cancel();
  EXPECT_TRUE(sibling.cancelled() && parent.Child().cancelled());
}

TEST(Cancellation, RunsEachCallbackOnceAndRefusesLateOnes) {
  const CancellationScope scope;
  int calls = 0;
  ASSERT_TRUE(scope.Register([&] { ++calls; }));
  EXPECT_TRUE(scope.TryDeregister(scope.Register([&] { calls += 100; }).value_or(0)));
  scope.Cancel();
  scope.Cancel();
  EXPECT_FALSE(scope.Register([&] { calls += 100; }));
  EXPECT_EQ(calls, 1);
}

TEST(Cancellation, ACallbackMayDeregisterItselfAndDestroyTheScope) {
  auto scope = std::make_unique<CancellationScope>();
  CancellationScope::Token token = 0;
  token = scope
              ->Register([&] {
                EXPECT_FALSE(scope->TryDeregister(token));
                scope.reset();
              })
              .value_or(0);
  scope->Cancel();
  EXPECT_EQ(scope, nullptr);
}

TEST(Cancellation, DeregisterWaitsForARunningCallback) {
  const CancellationScope scope;
  std::latch entered(1);
  std::atomic<bool> returned = false;
  const auto token = scope.Register([&] {
    entered.count_down();
    for (int i = 0; i < 1000; ++i) std::this_thread::yield();
    returned = true;
  });
  const std::jthread canceller([&] { scope.Cancel(); });
  entered.wait();
  scope.Deregister(token.value_or(0));
  EXPECT_TRUE(returned);
}

}  // namespace
}  // namespace plait
