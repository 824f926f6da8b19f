#include "node/connector.h"

#include "status_matchers.h"
#include "transport/system_network.h"

namespace plait {
namespace {

constexpr Duration kLong = std::chrono::minutes(5);

class Connectors : public testing::Test {
 protected:
  void Listen(Handshake::Terms terms) {
    address_ = *acceptor_.Listen("tcp:127.0.0.1:0");
    acceptor_.Open(std::move(terms),
                   [this](Connection connection) { accepted_.push_back(std::move(connection)); });
  }

  Status Dial(Handshake::Terms terms) {
    Connector dialer(platform_);
    dialer.Open(std::move(terms), nullptr);
    std::optional<Status> outcome;
    dialer.Dial(address_, {Purpose::kLink, 3, 5},
                [&](const Result<Connection>& connection) { outcome = connection.status(); });
    while (!outcome) loop_->RunOnce(Duration::max());
    return *outcome;
  }

  // Sends raw bytes, and returns what comes back before the acceptor hangs up.
  std::string Provoke(std::string bytes) {
    const std::unique_ptr<Socket> socket = *network_.Connect(address_);
    std::string answer;
    for (char byte = 0;; loop_->RunOnce(std::chrono::milliseconds(1))) {
      const iovec out = Part(bytes.data(), bytes.size());
      if (const auto written = socket->Write({&out, 1}); written.ok()) bytes.erase(0, *written);
      const iovec in = Part(&byte, 1);
      const Result<std::size_t> read = socket->Read({&in, 1});
      if (!read.ok()) return answer;
      answer.append(*read, byte);
    }
  }

  const std::unique_ptr<EventLoop> loop_ = *EventLoop::Create();
  SystemNetwork network_{*loop_};
  Platform platform_{*loop_, network_, SystemRandom()};
  Connector acceptor_{platform_};
  std::string address_;
  std::vector<Connection> accepted_;
};

TEST_F(Connectors, AdmitAPeerWithItsIntroduction) {
  Listen({"secret", kLong});
  ASSERT_OK(Dial({"secret", kLong}));
  ASSERT_EQ(accepted_.size(), 1U);
  EXPECT_EQ(accepted_[0].introduction.from, 3);
  EXPECT_EQ(accepted_[0].introduction.to, 5);
}

TEST_F(Connectors, RefuseAnotherSecretOrVersionAndSayWhich) {
  Listen({"secret", kLong});
  EXPECT_TRUE(FailedWith(Dial({"other", kLong}), Code::kMismatch, {"PLAIT_TOKEN"}));
  EXPECT_TRUE(FailedWith(Dial({"", kLong}), Code::kMismatch, {"PLAIT_TOKEN"}));
  EXPECT_TRUE(FailedWith(Dial({"secret", kLong, 99}), Code::kMismatch, {"version", "99"}));
  EXPECT_TRUE(accepted_.empty());
  EXPECT_OK(Dial({"secret", kLong}));
}

TEST_F(Connectors, TellAStrangerNothing) {
  Listen({"secret", kLong});
  EXPECT_EQ(Provoke("GET / HTTP/1.1\r\n\r\n"), "");
  EXPECT_TRUE(accepted_.empty());
}

TEST_F(Connectors, DropACallerThatSaysNothing) {
  Listen({"secret", std::chrono::milliseconds(20)});
  EXPECT_EQ(Provoke(""), "");
}

TEST_F(Connectors, AdmitAPeerBehindACrowdOfSilentCallers) {
  Listen({"secret", kLong});
  std::vector<std::unique_ptr<Socket>> crowd(300);
  for (auto& socket : crowd) socket = *network_.Connect(address_);
  EXPECT_OK(Dial({"secret", kLong}));
}

}  // namespace
}  // namespace plait
