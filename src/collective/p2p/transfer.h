// The start of a send or a receive: the offer and, for a large payload, its answer. See Mailbox.
#pragma once

#include "collective/call.h"
#include "collective/p2p/mailbox.h"
#include "tensor/device_run.h"

namespace plait {

struct GroupState;

class Transfer {
 public:
  enum class Progress : std::uint8_t { kWaiting, kDelivered, kPiecesFollow };

  // The short way for a small send, which needs no operation if its link takes it at once.
  // Otherwise this does nothing, and returns false.
  static bool TrySend(GroupState& group, const Call& call, PeerTable& peers);

  // A send takes its number here, and a receive gets it with the offer.
  void Start(const Call& call, Mailbox& mailbox);
  bool Accept(int rank, Message* message);
  // Adds to the device's next batch the download of a payload that may be inline.
  void Prefetch(const Buffers& buffers, DeviceRun& device) const;
  Result<Progress> Advance(Operation& operation, Port& port, const Buffers& buffers);
  void Clear();

  // The other rank, or kAnySource while a receive from any has no offer.
  int peer() const { return peer_; }
  std::uint64_t number() const { return number_; }
  std::size_t bytes() const { return bytes_; }
  // Whether the other rank has acted on this transfer, or will.
  bool engaged() const { return number_ != 0 && (!sends() || offered_); }
  // Whether it cannot go on without that rank.
  bool Needs(int rank, const Port& port) const;

 private:
  bool sends() const { return call_->kind == Collective::kSend; }
  Result<Progress> AdvanceSend(Operation& operation, Port& port, const Buffers& buffers);
  Result<Progress> AdvanceReceive(Operation& operation, Port& port, const Buffers& buffers);

  const Call* call_ = nullptr;
  Mailbox* mailbox_ = nullptr;
  int peer_ = 0;
  std::uint64_t number_ = 0;
  std::size_t bytes_ = 0;
  std::string opaque_name_;
  bool offered_ = false;
  bool inlined_ = false;
  Message* message_ = nullptr;  // A receive's offer, or a send's answer.
};

}  // namespace plait
