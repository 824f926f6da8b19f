#include "plait/status.h"

#include <algorithm>

#include "base/wire.h"
#include "base/wording.h"
#include "status_matchers.h"

namespace plait {
namespace {

TEST(Status, KeepsCodeRanksAndFlagThroughContextAndTheWire) {
  const Status sent = Status(Code::kPeerFailed, "gone", {2, 5}, true).WithContext("step");
  const std::string bytes = WireWriter().PutStatus(sent).bytes();
  WireReader reader(bytes);
  const Status received = reader.GetStatus();
  EXPECT_TRUE(reader.Finished());
  EXPECT_EQ(received.ToString(), "peer failed: step: gone");
  EXPECT_EQ(RanksOf(received), (std::vector{2, 5}));
  EXPECT_TRUE(received.derived());
}

TEST(Status, TheRootWinsInAnyOrder) {
  std::vector<Status> statuses = {
      {Code::kCancelled, "echo", {}, true}, {}, {Code::kInternal, "root"}};
  for (int turn = 0; turn < 3; ++turn) {
    EXPECT_EQ(Combine(statuses).ToString(), "internal error: root");
    std::rotate(statuses.begin(), statuses.begin() + 1, statuses.end());
  }
  EXPECT_TRUE(Combine(std::span(statuses).first(2)).derived());
  EXPECT_OK(Combine({}));
}

TEST(Status, ManyRootsAreListedUnderACap) {
  std::vector<Status> statuses;
  statuses.reserve(5000);
  for (int i = 0; i < 5000; ++i)
    statuses.push_back({Code::kInternal, "root " + std::to_string(i), {i}});
  const Status all = Combine(statuses);
  EXPECT_TRUE(FailedWith(all, Code::kInternal, {"5000 errors", "root 1\n", "more"}));
  EXPECT_LT(all.message().size(), 5000U);
  EXPECT_EQ(all.ranks().size(), 5000U);
}

TEST(Wire, EveryCutOfAMessageIsRefused) {
  const std::string whole =
      WireWriter().PutString("key").PutStatus({Code::kMismatch, "why", {1}}).bytes();
  for (std::size_t size = 0; size <= whole.size(); ++size) {
    WireReader reader(std::string_view(whole).substr(0, size));
    reader.GetString();
    (void)reader.GetStatus();
    EXPECT_EQ(reader.Finished(), size == whole.size());
  }
}

TEST(Wire, AnAbsurdCountAllocatesNothing) {
  const std::string bytes =
      WireWriter().Put(Code::kInternal).Put(false).PutString("x").Put(0xffffffffU).bytes();
  WireReader reader(bytes);
  EXPECT_OK(reader.GetStatus());
  EXPECT_FALSE(reader.Finished());
}

TEST(Wording, NamesRanks) {
  EXPECT_EQ(NameRanks(std::vector{2}), "rank 2");
  EXPECT_EQ(NameRanks(std::vector{0, 1, 3}), "rank 0, rank 1 and rank 3");
  EXPECT_EQ(NameRanks(std::vector{1, 2, 3, 4, 5, 9}), "rank 1 to rank 5 and rank 9");
}

}  // namespace
}  // namespace plait
