// Matches the sends of other ranks with this rank's receives.
//
// A send begins with an *offer*. A small payload is inline in it, and the send is then over. A
// large one waits for the receiver's *answer*, and follows in pieces, so it is never buffered.
// Offers from one rank with one tag match in the order in which they were made, and so do receives.
//
// A rank holds only so much from each sender. Past that, small sends wait like large ones.
#pragma once

#include <map>
#include <tuple>

#include "collective/engine/port.h"
#include "node/credit.h"

namespace plait {

class Operation;

inline constexpr std::size_t kLargestInlinePayload = 64 << 10;

// The words of an offer. Its key is the name of the type, if that is opaque.
struct Offer {
  static constexpr std::uint8_t kHasPayload = 1;  // In Header::flags.

  std::uint64_t count = 0;
  std::int32_t tag = 0;
  DType dtype = DType::kBytes;
  std::array<std::uint8_t, 3> unused = {};
  std::uint64_t transfer = 0;  // The sender's number for it, from 1. Answers and pieces repeat it.
};

class Mailbox {
 public:
  Mailbox(PeerTable& peers, std::uint64_t group, std::span<const int> members)
      : peers_(peers), group_(group), members_(members) {}

  std::uint64_t NextTransfer() { return ++last_transfer_; }

  // A send's offer must wait until the link has taken the one before it.
  void AddSend(Operation& send);
  bool MayOffer(const Operation& send) const;
  void OnOffered(const Operation& send);
  // Whether `rank` has room for this payload, which is then counted until it has been received.
  bool TakeRoom(int rank, std::size_t bytes);
  void ReturnRoom(int rank, std::size_t bytes);  // For one that was not sent after all.
  void GiveRoom(int rank, std::size_t bytes);

  // Of those that no receive has wanted. Null if there is none.
  Message* OldestOffer(int tag, int source) const;
  // With its sender.
  std::pair<int, Message*> TakeOldestOffer(int tag, int source);
  // The receive gets its offer through Accept, now or later.
  void AddReceive(Operation& receive);
  // Sends an answer to an offer without a payload. Without `receive` it declines.
  void Answer(int rank, std::uint64_t transfer, Operation* receive);

  // Takes offers, answers and the pieces of transfers.
  void OnMessage(int rank, Message* message);
  Operation* ReceiverOf(int rank, const Header& piece) const;

  // Forgets the operation, which may have been forgotten before.
  void Remove(const Operation& operation);
  // Both drop the offers that no receive has wanted. The second tells the senders that wait.
  void Drop();
  void Decline();

  bool has_sends() const { return !sends_.empty(); }
  // By their ranks in the job: those to which a send has ended that may not have been received.
  std::vector<int> BufferedTo() const;
  std::size_t unmatched() const { return offers_.size() / 2; }

 private:
  // The tag, the source, and a number that rises with time.
  using Place = std::tuple<int, int, std::uint64_t>;

  void OnOffer(int rank, Message* message);

  PeerTable& peers_;
  const std::uint64_t group_;
  const std::span<const int> members_;
  std::map<int, Credit<64 << 20>> credit_;  // By rank, like the next.
  std::map<int, Refund> refunds_;
  std::uint64_t last_transfer_ = 0;
  std::uint64_t offers_heard_ = 0;
  std::map<std::uint64_t, Operation*> sends_;                      // By their number.
  std::map<std::pair<int, std::uint64_t>, Operation*> unoffered_;  // By rank and number.
  std::map<Place, Operation*> receives_;                           // Those without an offer.
  // Those without a receive. Each is there twice: under its sender, and under kAnySource.
  std::map<Place, std::pair<int, Message*>> offers_;
  std::map<std::pair<int, std::uint64_t>, Operation*> answered_;  // By sender and number.
};

}  // namespace plait
