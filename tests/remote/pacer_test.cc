#include "remote/worker/pacer.h"

#include <gmock/gmock.h>

#include "kernels/op.h"
#include "status_matchers.h"

namespace plait::eager {
namespace {

using ::testing::ElementsAre;

// One device, which runs nothing until it is told to.
class HeldDevice final : public kernels::Compute {
 public:
  void Run(int /*device*/, std::uint64_t ticket, kernels::Task work, kernels::Task done) override {
    line_.emplace(ticket, std::pair(std::move(work), std::move(done)));
  }
  std::function<void(kernels::Task)> Poster() override {
    return [](const kernels::Task& task) { task(); };
  }

  bool RunNext() {
    if (line_.empty()) return false;
    const auto next = line_.extract(line_.begin());
    next.mapped().first();
    next.mapped().second();
    return true;
  }

 private:
  std::multimap<std::uint64_t, std::pair<kernels::Task, kernels::Task>> line_;
};

class PacerTest : public ::testing::Test {
 protected:
  PacerTest() {
    op_.kernel = [](kernels::Invocation& /*invocation*/) { return Status(); };
    op_.on_storages = true;
  }

  void Launch(std::uint64_t call) {
    const auto job = std::make_shared<kernels::Job>();
    job->op = &op_;
    job->ticket = call;
    const auto done = [this, call](const Status& status) {
      EXPECT_OK(status);
      ended_.push_back(call);
    };
    pacer_.Launch(job, done, [] {});
    AdvanceIfWoken();
  }

  void AdvanceIfWoken() {
    if (std::exchange(woken_, false)) pacer_.Advance();
  }

  void RunAll() {
    while (device_.RunNext()) AdvanceIfWoken();
  }

  kernels::Op op_;
  HeldDevice device_;
  bool crowded_ = false;
  bool woken_ = false;
  Pacer pacer_{device_, [this] { return crowded_; }, [this] { woken_ = true; }};
  std::vector<std::uint64_t> ended_;
};

TEST_F(PacerTest, AnEarlierCallOvertakesOneThatStandsInTheDevicesLine) {
  for (const std::uint64_t call : {2, 3, 1}) Launch(call);
  RunAll();
  EXPECT_THAT(ended_, ElementsAre(1, 2, 3));
}

TEST_F(PacerTest, OpsThatAreNotPyTorchsTakeTurns) {
  op_.on_storages = false;
  for (const std::uint64_t call : {2, 3, 1}) Launch(call);
  RunAll();
  EXPECT_THAT(ended_, ElementsAre(2, 3, 1));
}

TEST_F(PacerTest, ACrowdedWorkerRunsOnlyTheOldestCall) {
  pacer_.SetOldest(1);
  Launch(3);
  crowded_ = true;
  for (const std::uint64_t call : {2, 1}) Launch(call);
  RunAll();
  EXPECT_THAT(ended_, ElementsAre(1, 3));

  pacer_.SetOldest(2);
  pacer_.Advance();
  RunAll();
  EXPECT_THAT(ended_, ElementsAre(1, 3, 2));
}

}  // namespace
}  // namespace plait::eager
