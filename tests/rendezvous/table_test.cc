#include "rendezvous/table.h"

#include "status_matchers.h"

namespace plait::rendezvous {
namespace {

Value Scalar(int number) { return *Value::Copy(nullptr, Tensor(&number, DType::kInt32, {})); }

std::unique_ptr<Delivery> Of(int number) {
  return AtHand({Scalar(number), Value()}, [] {});
}

// Notes the first value of each bundle, or -1 for an error.
OnBundle Into(std::vector<int>& seen) {
  return [&seen](Result<Bundle> bundle) {
    seen.push_back(bundle.ok() ? bundle->front()->elements<int>()[0] : -1);
    if (bundle.ok()) EXPECT_FALSE(bundle->back()) << "the dead value has come alive";
  };
}

TEST(Table, EachKeyIsAQueueWhicheverSideComesFirst) {
  Table table;
  std::vector<int> seen;
  table.Send({}, Of(1));
  table.Send({}, Of(2));
  for (int i = 0; i < 4; ++i) table.Receive({}, Into(seen));
  table.Send({}, Of(3));
  table.Send({}, Of(4));
  EXPECT_EQ(seen, (std::vector{1, 2, 3, 4}));
  EXPECT_TRUE(table.empty());
}

TEST(Table, EveryPartOfAKeyCounts) {
  Table table;
  std::vector<int> seen;
  table.Receive({}, Into(seen));
  for (const Key key : {Key{.source = 1}, Key{.frame = 1}, Key{.iteration = 1}, Key{.edge = 1}}) {
    table.Send(key, Of(1));
  }
  EXPECT_TRUE(seen.empty());
  table.Send({}, Of(2));
  EXPECT_EQ(seen, std::vector{2});
}

TEST(Table, TheFirstAbortStaysAndReachesWhoeverComesDuringOrAfterIt) {
  Table table;
  std::vector<Status> outcomes;
  const auto note = [&](const Result<Bundle>& bundle) { outcomes.push_back(bundle.status()); };
  const Value queued = Scalar(1);
  table.Send({.edge = 1}, AtHand({queued}, [] { ADD_FAILURE() << "it was taken"; }));
  table.Receive({}, [&](const Result<Bundle>& bundle) {
    note(bundle);
    table.Abort({Code::kInternal, "second"});
    table.Receive({.edge = 1}, note);
    table.Send({}, Of(2));
  });
  table.Abort({Code::kPeerFailed, "first"});
  table.Receive({}, note);
  ASSERT_EQ(outcomes.size(), 3);
  for (const Status& outcome : outcomes)
    EXPECT_TRUE(FailedWith(outcome, Code::kPeerFailed, {"first"}));
  EXPECT_TRUE(queued.unique());
  EXPECT_TRUE(table.empty());
}

TEST(Table, AnAbortEndsAReceiveWhoseBytesAreOnTheirWayExactlyOnce) {
  struct Slow final : Delivery {
    explicit Slow(OnBundle& out) : kept(out) {}
    void Collect(const Memory* /*into*/, OnBundle done) override { kept = std::move(done); }
    OnBundle& kept;
  };
  OnBundle arrive;
  std::vector<int> seen;
  {
    Table table;
    table.Send({}, std::make_unique<Slow>(arrive));
    table.Receive({}, Into(seen));
    table.Receive({}, Into(seen));
  }
  arrive(Bundle{Scalar(1), Value()});
  EXPECT_EQ(seen, (std::vector{-1, -1}));
}

TEST(Table, ACallbackMayDestroyIt) {
  for (const bool aborts : {false, true}) {
    auto table = std::make_unique<Table>();
    std::vector<int> seen;
    table->Receive({}, [&](const Result<Bundle>& /*either*/) { table.reset(); });
    table->Receive({}, Into(seen));
    aborts ? table->Abort({Code::kInternal, "stop"}) : table->Send({}, Of(1));
    EXPECT_EQ(seen, std::vector{-1});
  }
}

TEST(Steps, AValueWaitsForAStepThatIsToComeAndNoOther) {
  Steps steps;
  const Value value = Scalar(1);
  for (const int step : {3, 5, 9}) steps.Find(step)->Send({}, AtHand({value, {}}, [] {}));
  std::vector<int> seen;
  steps.Open(5)->Receive({}, Into(seen));
  EXPECT_EQ(seen, std::vector{1});
  EXPECT_EQ(steps.Find(3), nullptr);
  steps.Pass(9);
  EXPECT_NE(steps.Find(5), nullptr);
  steps.Close(5);
  EXPECT_EQ(steps.Find(5), nullptr);
  EXPECT_EQ(steps.size(), 0);
  EXPECT_TRUE(value.unique());
}

}  // namespace
}  // namespace plait::rendezvous
