// The conformance suite, which every kind of link runs.

#include "transport/link.h"

#include <cstring>
#include <deque>
#include <random>
#include <thread>

#include "base/random.h"
#include "plait/tensor.h"
#include "status_matchers.h"
#include "transport/authority.h"
#include "transport/local_link.h"
#include "transport/shm/opening.h"
#include "transport/stream_link.h"
#include "transport/system_network.h"
#include "transport/ucx/link.h"

namespace plait {
namespace {

// One end of a link, with all that it has sent and received.
struct End final : BufferOwner, Receiver {
  ~End() { Hang(); }

  void Hang() {
    for (; !held.empty(); held.pop_front()) link->Release(held.front());
    link.reset();
  }

  void Send(std::uint64_t number, std::span<const std::byte> payload, std::string_view key = {},
            bool lend = false) {
    const Header header = {.payload_bytes = static_cast<std::uint32_t>(payload.size()),
                           .key_bytes = static_cast<std::uint16_t>(key.size()),
                           .words = {number, 0, ~number}};
    if (!link->Send({header, key.begin(), payload.data(), this, 0, lend})) ++unfinished;
  }

  void Step() {
    link->CheckPeer();
    link->Poll(*this);
    link->Flush();
  }

  void OnSent(std::uint32_t /*cookie*/) override { --unfinished; }
  void OnMessage(Message* message) override { held.push_back(message); }
  Place PlaceFor(const Header& /*header*/, std::string_view /*key*/) override {
    return {place, this};
  }

  std::unique_ptr<Link> link;
  std::deque<Message*> held;
  int unfinished = 0;
  std::byte* place = nullptr;
};

bool Holds(const Message& message, std::span<const std::byte> payload) {
  return std::ranges::equal(std::span(message.payload, message.header.payload_bytes), payload);
}

class Links : public testing::TestWithParam<std::string_view> {
 protected:
  void SetUp() override {
    std::mt19937 random(1);
    for (std::byte& byte : noise_.elements<std::byte>()) byte = static_cast<std::byte>(random());
    Open();
  }

  void Open() {
    if (GetParam() == "in-process") {
      LocalHub hub;
      a_.link = *hub.Take(0, 1);
      b_.link = *hub.Take(1, 0);
    } else {
      Connect();
    }
    ASSERT_EQ(a_.link->kind(), GetParam() == "tls" ? "tcp" : GetParam());
  }

  static bool Streams() { return GetParam() != "in-process" && GetParam() != "shm"; }

  void Connect() {
    SystemNetwork network(*loop_);
    std::vector<std::unique_ptr<shm::Opening>> openings;
    const bool tcp = Streams();
    if (GetParam() == "tls") tls_ = *Tls::Load(Authority("ca").Sign("own"));
    const auto open = [&](End& end, std::unique_ptr<Socket> socket) {
      if (tls_) socket = tls_->Wrap(*loop_, std::move(socket), &end == &a_);
      if (GetParam() == "ucx") {
        end.link = *MakeUcxLink(std::move(socket), {});
      } else if (tcp) {
        end.link = MakeStreamLink(std::move(socket));
      } else {
        openings.push_back(*shm::Opening::Start(*loop_, *shm::Arena::Create(), std::move(socket),
                                                [&](auto link) { end.link = *std::move(link); }));
      }
    };
    const auto listener = *network.Listen(tcp ? "tcp:127.0.0.1:0"
                                              : "unix:plait-test-" + Hex(SystemRandom().Bytes(8)));
    listener->Accept([&](std::unique_ptr<Socket> socket) { open(b_, std::move(socket)); });
    open(a_, *network.Connect(listener->address()));
    while (!a_.link || !b_.link) loop_->RunOnce(Duration::max());
    if (!tls_) return;
    // In a job the handshake has been made by now.
    for (End* end : {&a_, &b_}) end->Send(0, {});
    Until([&] { return !a_.held.empty() && !b_.held.empty(); });
    for (End* end : {&a_, &b_}) end->link->Release(std::exchange(end->held, {}).front());
  }

  // A link that is stuck shows as the test's timeout.
  template <typename Done>
  void Until(Done done) {
    while (!done()) {
      for (End* end : {&a_, &b_}) {
        if (end->link) end->Step();
      }
    }
  }

  // Mapped memory, so that every link that can lend does.
  std::span<std::byte> Noise(std::size_t at, std::size_t bytes) const {
    return {noise_.data() + at, bytes};
  }

  const std::unique_ptr<EventLoop> loop_ = *EventLoop::Create();
  const Tensor noise_ = *Tensor::Empty(DType::kUInt8, {2 * kLongestPayload});
  std::shared_ptr<const Tls> tls_;
  End a_;
  End b_;
};

INSTANTIATE_TEST_SUITE_P(, Links, testing::Values("in-process", "shm", "tcp", "tls", "ucx"),
                         [](const auto& test) { return std::string(test.param.substr(0, 2)); });

TEST_P(Links, DeliverEverySizeInOrderBothWays) {
  const std::vector<std::size_t> sizes = {0,   1,   16,   17,   79,   80,    81,
                                          472, 473, 2048, 8152, 8192, 65537, kLongestPayload};
  const std::vector<std::string> keys = {"", "k", std::string(kLongestKey, 'x')};
  const std::size_t count = sizes.size() * keys.size() * 2;
  const auto payload = [&](std::size_t i) { return Noise(i, sizes[i / 6]); };
  for (std::size_t i = 0; i < count; ++i) {
    for (End* end : {&a_, &b_}) end->Send(i, payload(i), keys[i % 3], i % 2 == 1);
  }
  for (std::size_t i = 0; i < count; ++i) {
    for (End* end : {&a_, &b_}) {
      Until([&] { return !end->held.empty(); });
      Message* message = end->held.front();
      ASSERT_EQ(message->header.words, (std::array<std::uint64_t, 3>{i, 0, ~i}));
      EXPECT_EQ(message->key, keys[i % 3]);
      EXPECT_TRUE(Holds(*message, payload(i)) && message->Intact());
      end->link->Release(message);
      end->held.pop_front();
    }
  }
  Until([&] { return a_.unfinished == 0 && b_.unfinished == 0; });
}

TEST_P(Links, HeldMessagesBlockNoLaterOnesAndStayWhole) {
  constexpr std::size_t kCount = 300;
  const auto payload = [&](std::size_t i) { return Noise(i, i < 150 ? 8 : 20000); };
  for (std::size_t i = 0; i < kCount; ++i) a_.Send(i, payload(i), "key", i > 220);
  Until([&] { return b_.held.size() == kCount; });
  for (std::size_t i = kCount; i-- > 0; b_.held.pop_back()) {
    EXPECT_TRUE(Holds(*b_.held[i], payload(i)) && b_.held[i]->key == "key");
    b_.link->Release(b_.held[i]);
  }
  Until([&] { return a_.unfinished == 0; });
}

// In shared memory these go in slots that change hands with each message.
TEST_P(Links, AnAnswerNeverOverwritesAMessageThatIsHeld) {
  std::mt19937 random(2);
  for (std::uint64_t number = 0; number < 1000; ++number) {
    End& from = random() % 2 == 0 ? a_ : b_;
    End& to = &from == &a_ ? b_ : a_;
    const std::size_t held = to.held.size();
    from.Send(number, Noise(number, 100 + number));
    Until([&] { return to.held.size() > held && from.unfinished == 0; });
    while (!to.held.empty() && random() % 3 != 0) {
      const auto any = to.held.begin() + static_cast<std::ptrdiff_t>(random() % to.held.size());
      const std::uint64_t its = (*any)->header.words[0];
      ASSERT_TRUE(Holds(**any, Noise(its, 100 + its)));
      to.link->Release(*any);
      to.held.erase(any);
    }
  }
}

TEST_P(Links, APeekTakesAMessageOnlyIfThatIsReleased) {
  for (std::uint64_t number = 0; number < 3; ++number) a_.Send(number, Noise(number, 1000));
  if (GetParam() != "shm") {
    EXPECT_TRUE(b_.link->Peek().needs_poll);
    return;
  }
  b_.link->Release(b_.link->Peek().message);
  for (int look = 0; look < 2; ++look) EXPECT_TRUE(Holds(*b_.link->Peek().message, Noise(1, 1000)));
  b_.Step();
  ASSERT_EQ(b_.held.size(), 2U);
  EXPECT_TRUE(Holds(*b_.held[0], Noise(1, 1000)));
  EXPECT_EQ(b_.link->Peek().message, nullptr);
}

TEST_P(Links, ANowOrNeverSendArrivesExactlyIfItWasTaken) {
  std::size_t taken = 0;
  for (int i = 0; i < 200; ++i) taken += a_.link->Send({.now_or_never = true}) ? 1 : 0;
  a_.Send(1, {});
  Until([&] { return !b_.held.empty() && b_.held.back()->header.words[0] == 1; });
  EXPECT_EQ(b_.held.size(), taken + 1);
  EXPECT_EQ(taken == 0, Streams());
}

TEST_P(Links, TheMemoryOfAFinishedSendIsFree) {
  const std::vector<std::byte> sent(Noise(0, kLongestPayload).begin(),
                                    Noise(0, kLongestPayload).end());
  a_.Send(0, Noise(0, kLongestPayload));
  Until([&] { return a_.unfinished == 0; });
  std::memset(noise_.data(), 0, noise_.bytes());
  Until([&] { return !b_.held.empty(); });
  EXPECT_TRUE(Holds(*b_.held[0], sent));
}

TEST_P(Links, AWithdrawnMessageArrivesWholeOrNotIntactOrNotAtAll) {
  const std::vector<std::byte> sent(Noise(0, kLongestPayload).begin(),
                                    Noise(0, kLongestPayload).end());
  for (int i = 0; i < 100; ++i) a_.Send(i, Noise(0, kLongestPayload), {}, true);
  a_.link->Withdraw(&a_);
  EXPECT_EQ(a_.unfinished, 0);
  std::memset(noise_.data(), 0, noise_.bytes());
  a_.Send(1000, {});
  Until([&] { return !b_.held.empty() && b_.held.back()->header.words[0] == 1000; });
  EXPECT_LT(b_.held.size(), 100U);
  for (std::size_t i = 0; i + 1 < b_.held.size(); ++i) {
    EXPECT_TRUE(Holds(*b_.held[i], sent) || !b_.held[i]->Intact());
  }
}

TEST_P(Links, ALoanThatThePeerHoldsIsRevokedOrWaitedFor) {
  a_.Send(0, Noise(0, 65536), {}, true);
  Until([&] { return !b_.held.empty(); });
  a_.link->Withdraw(&a_);
  const bool in_place = b_.held[0]->payload == noise_.data() || b_.held[0]->revoked != nullptr;
  EXPECT_EQ(in_place, !Streams());
  EXPECT_TRUE(!in_place || a_.unfinished == 1 || !b_.held[0]->Intact());
  b_.link->Release(b_.held[0]);
  b_.held.clear();
  Until([&] { return a_.unfinished == 0; });
}

TEST_P(Links, NothingIsWrittenToAWithdrawnPlace) {
  std::vector<std::byte> place(kLongestPayload);
  b_.place = place.data();
  a_.Send(0, Noise(0, kLongestPayload));
  a_.Step();
  b_.Step();
  b_.link->Withdraw(&b_);
  b_.place = nullptr;  // It must not be offered again, if the message had not begun to arrive.
  const std::vector<std::byte> before = place;
  a_.Send(1, {});
  Until([&] { return !b_.held.empty() && b_.held.back()->header.words[0] == 1; });
  EXPECT_EQ(place, before);
}

TEST_P(Links, CloseOnlyAfterAllThatWasSent) {
  for (int i = 0; i < 5; ++i) a_.Send(i, Noise(i, 3000));
  Until([&] { return a_.unfinished == 0 && !a_.link->Draining(); });
  a_.Hang();
  Until([&] { return !b_.link->closed().ok(); });
  ASSERT_EQ(b_.held.size(), 5U);
  EXPECT_TRUE(Holds(*b_.held[4], Noise(4, 3000)));
  b_.Send(0, Noise(0, 65536), {}, true);
  b_.link->Withdraw(&b_);
  EXPECT_EQ(b_.unfinished, 0);
}

TEST_P(Links, ASendFinishesThoughItsReceiverLeavesAtOnce) {
  const int rounds = GetParam() == "ucx" ? 500 : 3;  // Only there does a send wait for an answer.
  for (int round = 0; round < rounds; ++round) {
    a_.Send(0, Noise(0, 8));
    Until([&] { return !b_.held.empty(); });
    b_.Hang();
    Until([&] { return !a_.link->closed().ok(); });
    ASSERT_EQ(a_.unfinished, 0) << "in round " << round;
    a_.Hang();
    Open();
  }
}

// Both sides sleep whenever they can, so a lost wake-up hangs this.
TEST_P(Links, WakeASleeperForMessagesRoomAndClosing) {
  const auto sleep_until = [](End& end, auto done) {
    for (end.Step(); !done(); end.Step()) {
      std::array<pollfd, 2> watches = {{{-1, 0, 0}, {-1, 0, 0}}};
      if (end.link->Arm(watches)) poll(watches.data(), watches.size(), -1);
      end.link->Disarm(watches);
    }
  };
  constexpr std::uint64_t kRounds = 2000;
  const std::jthread other([&] {
    for (std::uint64_t i = 0; i < kRounds; ++i) {
      sleep_until(b_, [&] { return !b_.held.empty(); });
      EXPECT_EQ(b_.held.front()->header.words[0], i);
      b_.link->Release(b_.held.front());
      b_.held.pop_front();
      b_.link->Flush();
    }
    sleep_until(b_, [&] { return !b_.link->closed().ok(); });
  });
  for (std::uint64_t i = 0; i < kRounds; ++i) {
    a_.Send(i, Noise(0, 10000), {}, i % 100 < 50);
    sleep_until(a_, [&] { return a_.unfinished == 0; });
  }
  a_.Hang();
}

TEST(StreamLink, RefusesAnAbsurdLength) {
  const std::unique_ptr<EventLoop> loop = *EventLoop::Create();
  SystemNetwork network(*loop);
  End end;
  const auto listener = *network.Listen("tcp:127.0.0.1:0");
  listener->Accept(
      [&](std::unique_ptr<Socket> socket) { end.link = MakeStreamLink(std::move(socket)); });
  const std::unique_ptr<Socket> socket = *network.Connect(listener->address());
  while (!end.link) loop->RunOnce(Duration::max());
  const Header header = {.payload_bytes = 0xffffffff};
  const iovec part = Part(&header, sizeof header);
  ASSERT_EQ(*socket->Write({&part, 1}), sizeof header);
  while (end.link->closed().ok()) end.Step();
  EXPECT_TRUE(FailedWith(end.link->closed(), Code::kInternal, {"4294967295"}));
}

}  // namespace
}  // namespace plait
