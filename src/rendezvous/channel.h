// The rendezvous with one other task, over one link. See docs/wire.md for the messages.
//
// A small bundle in host memory is pushed, as long as the receiver has given credit for it. Any
// other is offered, and stays with the sender until its receiver pulls it. So what waits for a
// receiver is bounded. Collectives share the link, through circuits.
#pragma once

#include <deque>
#include <string>

#include "node/credit.h"
#include "rendezvous/pieces.h"
#include "transport/link.h"

namespace plait::rendezvous {

inline constexpr std::size_t kLargestPush = 256 << 10;
inline constexpr std::size_t kPushWindow = 8 << 20;

// Runs once the bundle has left, or has been declined; with an error if the link broke first.
using OnLeft = std::function<void(const Status&)>;

class Channel final : public std::enable_shared_from_this<Channel>, Receiver, BufferOwner {
 public:
  // What the channels of a task share.
  struct Shared {
    std::shared_ptr<Ledger> ledger;
    std::function<std::shared_ptr<Table>(StepId)> find_table;
    std::function<void()> wake;  // Asks for a Poll.
    Bell bell;                   // The same from any thread, for a task that has accelerators.
    std::uint64_t bundles_sent = 0;
  };

  Channel(Shared& shared, std::uint64_t peer) : shared_(shared), peer_(peer) {}

  // Until then, what is sent waits.
  void Attach(std::unique_ptr<Link> link);
  // The bundle must hold no variable.
  void Send(StepId step, const Key& key, Bundle bundle, OnLeft done);
  // For a circuit, which shares the link. `use` runs once, at once if there is one.
  using UseLink = std::function<void(Result<std::shared_ptr<Link>>)>;
  void WithLink(UseLink use);
  // Forgets the step's offers, without a word to their senders.
  void Withdraw(StepId step);

  bool Poll();
  // Sends a heartbeat, and returns a count that rises as the other side is heard.
  std::uint64_t Beat();
  // Tells the other side why it is about to break, in case only one direction has failed.
  void TellUnheard(Duration silence) { Tell(Type::kUnheard, silence.count()); }
  // Has the channel closed by its owner, which then calls Close.
  void Break(const Status& why);
  void Close();

  // Whether it leaves the link alone until a device has caught up, and so sleeps on the bell.
  bool Paused();
  Link* link() const { return link_.get(); }
  std::uint64_t peer() const { return peer_; }
  const Status& broken() const { return broken_; }
  std::size_t transfers() const { return offers_.size() + streams_.size() + pulls_.size(); }

 private:
  class Pushed;
  class Offered;
  enum class Type : std::uint8_t {
    kPush,
    kOffer,
    kPull,
    kDecline,
    kPiece,
    kGone,
    kCredit,
    kUnheard
  };

  struct QueuedSend {
    Header header;
    std::string text;
    Piece piece;  // Instead of the text.
  };
  struct Offer {
    std::uint64_t id;
    StepId step;
    Source source;
    OnLeft done;
  };
  struct Pull {
    Sink sink;
    OnBundle done;
  };

  void OnMessage(Message* message) override { arrived_.push_back(message); }
  Place PlaceFor(const Header& header, std::string_view key) override;
  void OnSent(std::uint32_t /*cookie*/) override { sends_.pop_front(); }

  void Post(QueuedSend send);
  void Tell(Type type, std::uint64_t number);
  bool Stream();
  bool Land();
  // Returns false for a message that breaks the protocol.
  bool Handle(const Message& message);
  bool TakeBundle(const Message& message);
  bool TakePiece(const Message& message);
  void PassToCircuit(Message* message);
  void Free(std::size_t bytes);

  Shared& shared_;
  const std::uint64_t peer_;
  std::shared_ptr<Link> link_;
  std::vector<UseLink> awaiting_link_;
  Status broken_;
  std::uint64_t heard_ = 0;

  std::deque<QueuedSend> sends_;  // Those that the link has not finished with, in order.
  Credit<kPushWindow> credit_;
  std::uint64_t last_offer_ = 0;
  std::map<std::uint64_t, Offer> offers_;
  std::deque<Offer> streams_;  // Offers that have been pulled.

  std::vector<Message*> arrived_;
  std::map<std::uint64_t, Pull> pulls_;
  Credit<kPushWindow> held_;  // By pushed bundles, until they are collected.
  Refund refund_;
};

}  // namespace plait::rendezvous
