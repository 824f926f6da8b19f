// Envelopes of any size on one link, in order.
//
// An envelope's head has all but its large buffers. Heads follow each other as one stream of bytes,
// so that those which wait share a message of the link. After a head come its large buffers, which
// are read where the sender has them and written where the receiver keeps them.
#pragma once

#include <deque>
#include <functional>

#include "calls/envelope.h"
#include "transport/link.h"
#include "transport/shm/adaptive_copy.h"

namespace plait::calls {

inline constexpr std::size_t kLargeBuffer = 64 << 10;

// For one thread at a time.
class EnvelopeStream final : Receiver, BufferOwner {
 public:
  // Names the large buffers of an envelope, for their owner. It is 0 if there are none.
  using Loan = std::uint64_t;

  // `on_returned` hears of each loan when its memory is no longer read, at the latest on
  // destruction.
  explicit EnvelopeStream(std::function<void(Loan)> on_returned)
      : on_returned_(std::move(on_returned)) {}
  ~EnvelopeStream();

  void Attach(std::unique_ptr<Link> link) { link_ = std::move(link); }
  Link* link() const { return link_.get(); }

  void Queue(const Envelope& envelope, Loan loan);
  // Hands the link as much as it takes without waiting, and returns whether there was any.
  bool Flush();
  bool backlogged() const { return !unsent_.empty(); }

  // Moves a bounded amount in both directions, and returns whether anything moved.
  bool Poll(std::vector<Envelope>& arrived);
  // Counts the link's messages that have come.
  std::uint64_t heard() const { return heard_; }
  const Status& broken() const { return broken_; }

 private:
  enum Type : std::uint8_t { kHeads, kBulk };

  struct Segment {
    std::string heads;
    std::span<const std::byte> bulk;  // If there are no heads.
    Loan loan = 0;                    // In the last of an envelope.
  };

  void Advance();
  void OnSent(std::uint32_t /*cookie*/) override { Advance(); }

  void OnMessage(Message* message) override;
  Place PlaceFor(const Header& header, std::string_view key) override;
  void TakeHeads(std::string_view bytes);
  void TakeHead(std::string_view head);
  void TakeBulk(const Message& message);
  void DeliverIfWhole();
  void Break();

  const std::function<void(Loan)> on_returned_;
  std::unique_ptr<Link> link_;
  Status broken_;

  std::deque<Segment> unsent_;
  std::size_t sent_ = 0;       // Of the first.
  std::size_t in_flight_ = 0;  // The bytes after those, which the link is reading.

  std::vector<Envelope>* arrived_ = nullptr;
  std::uint64_t heard_ = 0;
  std::string partial_head_;
  Envelope incoming_;
  // What its large buffers still lack. There is no memory behind one that could not be allocated.
  std::deque<std::pair<std::byte*, std::size_t>> missing_;
  AdaptiveCopy copy_ = AdaptiveCopy::ToMemory();
};

}  // namespace plait::calls
