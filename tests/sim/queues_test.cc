// When the time of a call starts, in simulated time.

#include <gmock/gmock.h>

#include "collective/calls.h"
#include "sim/cluster.h"
#include "status_matchers.h"

namespace plait::sim {
namespace {

class Queues : public testing::TestWithParam<Collective> {
 protected:
  void SetUp() override { ASSERT_TRUE(cluster.Join()); }

  // Rank 0 makes the call of the test, and rank 1 the one that matches it.
  Future<> Make(int rank, const CallOptions& options) {
    const Calls calls = {rank, 2, options};
    const Tensor tensor = Tensor::Of(memory.emplace_back(100'000));
    if (GetParam() == Collective::kAllReduce)
      return cluster.node(rank).Start(calls.AllReduce(tensor, tensor, ReduceOp::kSum));
    const bool sends = (GetParam() == Collective::kSend) == (rank == 0);
    return cluster.node(rank).Start(sends ? calls.Send(tensor, 1 - rank, 0)
                                          : calls.Recv(tensor, 1 - rank, 0));
  }
  void Pass(int seconds) {
    cluster.world().RunUntil([] { return false; }, std::chrono::seconds(seconds));
  }

  std::deque<std::vector<int>> memory;
  Cluster cluster{2, 1, {{std::chrono::microseconds(20), 1e10}, {}}};
};

INSTANTIATE_TEST_SUITE_P(, Queues,
                         testing::Values(Collective::kAllReduce, Collective::kSend,
                                         Collective::kRecv),
                         [](const auto& test) { return std::string(Name(test.param)); });

TEST_P(Queues, ACallsTimeStartsWhenItIsFirst) {
  const CallOptions options = {.timeout = std::chrono::seconds(10)};
  std::vector<Future<>> queued;
  queued.reserve(6);
  for (int i = 0; i < 6; ++i) queued.push_back(Make(0, options));
  for (int i = 0; i < 5; ++i) {
    Pass(8);
    static_cast<void>(Make(1, options));
  }
  Pass(8);
  for (int i = 0; i < 5; ++i) ASSERT_TRUE(queued[i].ready() && queued[i].Wait().ok()) << i;
  EXPECT_FALSE(queued[5].ready());
  EXPECT_THAT(cluster.node(0).warnings(), testing::IsEmpty());
  Pass(3);
  ASSERT_TRUE(queued[5].ready());
  EXPECT_TRUE(
      FailedWith(queued[5].Wait(), Code::kDeadlineExceeded, {"10 s", "rank 1 has not made"}));
}

TEST_P(Queues, AStandingCallNeitherExpiresNorWarns) {
  const Future<> standing = Make(0, {.standing = true});
  Pass(1000);
  static_cast<void>(Make(1, {}));
  Pass(1);
  ASSERT_TRUE(standing.ready());
  EXPECT_OK(standing.Wait());
  EXPECT_THAT(cluster.node(0).warnings(), testing::IsEmpty());
}

}  // namespace
}  // namespace plait::sim
