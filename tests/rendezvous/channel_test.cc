#include "rendezvous/channel.h"

#include <algorithm>
#include <random>

#include "status_matchers.h"
#include "transport/local_link.h"

namespace plait::rendezvous {
namespace {

Value Bytes(std::int64_t count) {
  Value value = *Value::Allocate(nullptr, DType::kUInt8, {count});
  for (std::uint8_t i = 0; std::uint8_t& byte : value->elements<std::uint8_t>()) byte = i += 7;
  return value;
}

class ChannelTest : public testing::Test {
 protected:
  ChannelTest() {
    sender->Attach(*hub.Take(0, 1));
    receiver->Attach(*hub.Take(1, 0));
  }

  void Settle() {
    for (int quiet = 0; quiet < 2;) {
      const bool sent = sender->Poll();
      quiet = receiver->Poll() || sent ? 0 : quiet + 1;
    }
  }
  void Send(std::uint32_t edge, Bundle bundle) {
    sender->Send({0, 1}, {.edge = edge}, std::move(bundle),
                 [this](const Status& status) { left.push_back(status); });
  }
  void Receive(std::uint32_t edge) {
    steps.Find(1)->Receive({.source = 7, .edge = edge},
                           [this](Result<Bundle> it) { received.push_back(std::move(it)); });
  }

  std::vector<Status> left;
  std::vector<Result<Bundle>> received;
  LocalHub hub;
  Channel::Shared shared = {std::make_shared<Ledger>(64 << 20),
                            [this](StepId id) { return steps.Find(id.step); }, [] {}};
  std::shared_ptr<Channel> sender = std::make_shared<Channel>(shared, 8);
  std::shared_ptr<Channel> receiver = std::make_shared<Channel>(shared, 7);
  Steps steps;
};

TEST_F(ChannelTest, LiveDeadAndEmptyValuesKeepTheirPlacesPushedOrPulled) {
  for (const std::int64_t size : {5, 1'000'003}) {
    const Bundle bundle = {Value(), Bytes(size), Bytes(0), Value(), Bytes(3)};
    Send(0, bundle);
    Receive(0);
    Settle();
    ASSERT_OK(received.back().status());
    for (std::size_t i = 0; const Value& got : *received.back()) {
      const Value& sent = bundle[i++];
      ASSERT_EQ(bool{got}, bool{sent});
      if (got) EXPECT_TRUE(std::ranges::equal(got->elements<char>(), sent->elements<char>()));
    }
  }
  EXPECT_EQ(left.size(), 2);
}

TEST_F(ChannelTest, WhatNobodyReceivesTakesBoundedMemoryThere) {
  for (std::uint32_t edge = 0; edge < 200; ++edge) Send(edge, {Bytes(200'000)});
  Settle();
  EXPECT_LE(shared.ledger->bytes(), kPushWindow);
  EXPECT_LT(left.size(), 50);
  for (std::uint32_t edge = 200; edge-- > 0;) Receive(edge);
  Settle();
  EXPECT_EQ(received.size(), 200);
  Send(0, {Bytes(200'000)});
  EXPECT_EQ(left.size(), 201) << "the credit has not come back";
}

TEST_F(ChannelTest, AStepThatEndsDeclinesWhatCameAndWhatComes) {
  steps.Open(1);
  Send(0, {Bytes(1'000'000)});
  Send(1, {Bytes(10)});
  Settle();
  steps.Close(1);
  Send(2, {Bytes(1'000'000)});
  Settle();
  EXPECT_EQ(left.size(), 3);
  EXPECT_EQ(shared.ledger->bytes() + sender->transfers() + steps.size(), 0);
}

TEST_F(ChannelTest, APullOfWhatWasWithdrawnFailsAndOneAboveTheLimitToo) {
  Send(0, {Bytes(1'000'000)});
  Settle();
  sender->Withdraw({0, 1});
  Receive(0);
  Settle();
  Send(1, {Bytes(65 << 20)});
  Receive(1);
  Settle();
  ASSERT_EQ(received.size(), 2);
  EXPECT_TRUE(received[0].status().derived());
  EXPECT_TRUE(FailedWith(received[1].status(), Code::kResourceExhausted, {"memory limit"}));
  EXPECT_EQ(shared.ledger->bytes() + sender->transfers() + receiver->transfers(), 0);
}

TEST_F(ChannelTest, RandomMessagesAtWorstBreakTheLine) {
  std::mt19937 random(1);
  int broken = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    LocalHub own;
    const auto victim = std::make_shared<Channel>(shared, 7);
    const std::unique_ptr<Link> intruder = *own.Take(0, 1);
    victim->Attach(*own.Take(1, 0));
    // A key, and then mostly small numbers, which make counts, types and shapes.
    std::vector<std::byte> payload(20 + random() % 16);
    for (std::byte& byte : std::span(payload).subspan(20))
      byte = std::byte(random() % 3 == 0 ? random() % 3 : 0);
    Header header = {.payload_bytes = static_cast<std::uint32_t>(payload.size()),
                     .words = {random() % 2, 0, 1}};
    header.type = random() % 9;
    ASSERT_TRUE(intruder->Send({header, nullptr, payload.data()}));
    victim->Poll();
    broken += victim->broken().ok() ? 0 : 1;
  }
  EXPECT_GT(broken, 500);
  steps.CloseAll();
  EXPECT_EQ(shared.ledger->bytes(), 0);
}

}  // namespace
}  // namespace plait::rendezvous
