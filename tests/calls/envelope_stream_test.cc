#include "calls/envelope_stream.h"

#include <random>

#include "status_matchers.h"
#include "transport/local_link.h"

namespace plait::calls {
namespace {

class EnvelopeStreamTest : public testing::Test {
 protected:
  EnvelopeStreamTest() { receiver.Attach(*hub.Take(1, 0)); }

  void Settle() {
    for (std::vector<Envelope> none; sender->Poll(none) | receiver.Poll(arrived);) continue;
  }

  LocalHub hub;
  std::vector<EnvelopeStream::Loan> returned;
  std::optional<EnvelopeStream> sender{[this](EnvelopeStream::Loan it) { returned.push_back(it); }};
  EnvelopeStream receiver{nullptr};
  std::vector<Envelope> arrived;
};

TEST_F(EnvelopeStreamTest, EnvelopesOfAnySizeArriveWholeAndInOrder) {
  std::mt19937 random(1);
  std::string memory(1 << 20, 0);
  for (char& byte : memory) byte = static_cast<char>(random());
  constexpr std::array<std::size_t, 8> kSizes = {
      0, 1, 127, 128, kLargeBuffer - 1, kLargeBuffer, 256 << 10, (512 << 10) + 1};
  std::vector<Envelope> sent(200);
  std::vector<EnvelopeStream::Loan> lent;
  for (std::uint64_t call = 0; Envelope & envelope : sent) {
    envelope = {Envelope::Kind::kRequest, Envelope::Role::kUses, ++call << 40, {1, 300, call}, "f"};
    envelope.references.assign(random() % 3, {2, 3, ~call});
    bool large = false;
    for (std::size_t left = random() % 12; left > 0; --left) {
      const std::size_t size = kSizes.at(random() % (call % 2 == 0 ? 5 : 8));
      envelope.buffers.emplace_back(&memory[random() % 1000], size);
      large |= size >= kLargeBuffer;
    }
    sender->Queue(envelope, large ? lent.emplace_back(call) : 0);
    if (call == 20) sender->Attach(*hub.Take(0, 1));
    if (random() % 4 == 0) Settle();
  }
  Settle();
  ASSERT_OK(receiver.broken());
  EXPECT_EQ(returned, lent);
  ASSERT_EQ(arrived.size(), sent.size());
  for (std::size_t i = 0; i < sent.size(); ++i) {
    EXPECT_EQ(std::tie(arrived[i].call, arrived[i].subject, arrived[i].name, arrived[i].references),
              std::tie(sent[i].call, sent[i].subject, sent[i].name, sent[i].references));
    EXPECT_TRUE(
        std::ranges::equal(arrived[i].buffers, sent[i].buffers, {}, &Buffer::text, &Buffer::text));
  }
}

TEST_F(EnvelopeStreamTest, WhatWasNeverSentIsReturned) {
  const std::string memory(kLargeBuffer, 0);
  Envelope envelope;
  envelope.buffers.emplace_back(memory.data(), memory.size());
  sender->Queue(envelope, 7);
  sender.reset();
  EXPECT_EQ(returned, std::vector<EnvelopeStream::Loan>{7});
}

TEST_F(EnvelopeStreamTest, RubbishBreaksTheStream) {
  const std::unique_ptr<Link> link = *hub.Take(0, 1);
  const std::string head = WireWriter().Put(std::uint64_t{3}).PutRaw("\xff\xff\xff").bytes();
  ASSERT_TRUE(link->Send({.header = {.payload_bytes = static_cast<std::uint32_t>(head.size())},
                          .payload = reinterpret_cast<const std::byte*>(head.data())}));
  link->Flush();
  Settle();
  EXPECT_EQ(receiver.broken().code(), Code::kInternal);
  EXPECT_TRUE(arrived.empty());
}

}  // namespace
}  // namespace plait::calls
