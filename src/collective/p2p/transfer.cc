#include "collective/p2p/transfer.h"

#include "base/hash.h"
#include "collective/engine/operation.h"
#include "plait/group.h"
#include "tensor/strided.h"

namespace plait {
namespace {

// Empty unless the type is opaque. The name of a record's type may be too long for a key.
std::string OpaqueName(const Tensor& tensor) {
  if (tensor.dtype() != DType::kBytes) return {};
  const std::string_view name = tensor.type_name();
  if (name.size() <= kLongestKey) return std::string(name);
  return fmt::format("{}... ({:x})", name.substr(0, kLongestKey / 2), Hash().AddAll(name).value());
}

std::string Elements(std::uint64_t count, DType dtype, std::string_view opaque_name) {
  const bool named = !opaque_name.empty() && opaque_name != Name(dtype);
  return fmt::format("{} {}{}{}", count, Name(dtype), named ? " of " : "",
                     named ? opaque_name : "");
}

Header OfferOf(const Call& send, std::uint64_t number, bool inlined) {
  const Tensor& tensor = *send.subject();
  const Offer offer = {tensor.count(), send.tag, tensor.dtype(), {}, number};
  return {.payload_bytes = static_cast<std::uint32_t>(inlined ? tensor.bytes() : 0),
          .type = kOfferMessage,
          .flags = inlined ? Offer::kHasPayload : std::uint8_t{0},
          .words = std::bit_cast<Signature::Words>(offer)};
}

}  // namespace

bool Transfer::TrySend(GroupState& group, const Call& call, PeerTable& peers) {
  Mailbox& mailbox = group.mailbox;
  const Tensor& tensor = call.input.tensors[0];
  if (mailbox.has_sends() || call.root < 0 || call.root >= group.size() ||
      call.root == group.rank || !HasPlainOptions(call) || !IsPlain(tensor) ||
      tensor.bytes() > kLargestInlinePayload) {
    return false;
  }
  Link* link = peers.link(group.members[call.root]);
  if (link == nullptr || !mailbox.TakeRoom(call.root, tensor.bytes())) return false;
  Outgoing outgoing = {.header = OfferOf(call, mailbox.NextTransfer(), true),
                       .payload = tensor.data(),
                       .now_or_never = true};
  outgoing.header.group = group.id;
  outgoing.header.cpu = CurrentCpu();
  const bool sent = link->Send(outgoing);
  sent ? link->Flush() : mailbox.ReturnRoom(call.root, tensor.bytes());
  return sent;
}

void Transfer::Start(const Call& call, Mailbox& mailbox) {
  call_ = &call;
  mailbox_ = &mailbox;
  peer_ = call.root;
  number_ = sends() ? mailbox.NextTransfer() : 0;
  bytes_ = call.subject()->bytes();
  opaque_name_ = OpaqueName(*call.subject());
  offered_ = false;
}

bool Transfer::Accept(int rank, Message* message) {
  if (sends() && (rank != peer_ || message_ != nullptr)) return false;
  peer_ = rank;
  number_ = message->header.words[2];
  message_ = message;
  return true;
}

void Transfer::Prefetch(const Buffers& buffers, DeviceRun& device) const {
  if (sends() && bytes_ <= kLargestInlinePayload) device.Download(buffers.inputs[0], bytes_);
}

Result<Transfer::Progress> Transfer::Advance(Operation& operation, Port& port,
                                             const Buffers& buffers) {
  return sends() ? AdvanceSend(operation, port, buffers) : AdvanceReceive(operation, port, buffers);
}

Result<Transfer::Progress> Transfer::AdvanceSend(Operation& operation, Port& port,
                                                 const Buffers& buffers) {
  if (!offered_) {
    if (!port.Reach(peer_) || !mailbox_->MayOffer(operation)) return Progress::kWaiting;
    inlined_ = bytes_ <= kLargestInlinePayload && mailbox_->TakeRoom(peer_, bytes_);
    Outgoing outgoing = {.header = OfferOf(*call_, number_, inlined_),
                         .payload = buffers.inputs[0]};
    if (DeviceRun* device = operation.device()) {
      outgoing.payload = device->Payload(DeviceRun::kWholeCall, 0);
    }
    port.Send(peer_, outgoing, opaque_name_);
    offered_ = true;
  }
  if (port.unfinished_sends > 0) return Progress::kWaiting;
  mailbox_->OnOffered(operation);
  if (inlined_) return Progress::kDelivered;
  if (message_ == nullptr) return Progress::kWaiting;
  if (message_->header.words[0] != 0) return Progress::kPiecesFollow;
  return Status(Code::kPeerFailed, fmt::format("rank {} left the group without receiving", peer_),
                {peer_});
}

Result<Transfer::Progress> Transfer::AdvanceReceive(Operation& operation, Port& port,
                                                    const Buffers& buffers) {
  if (message_ == nullptr) {
    // A sender opens the link, but each member of a process must take its own end of theirs.
    for (int rank = 0; rank < std::ssize(port.members); ++rank) {
      if (peer_ == rank || (peer_ == kAnySource && operation.group().SharesProcessWith(rank)))
        port.Reach(rank);
    }
    return Progress::kWaiting;
  }
  const Tensor& tensor = *call_->subject();
  const auto offer = std::bit_cast<Offer>(message_->header.words);
  if (static_cast<int>(offer.dtype) >= kDTypeCount || offer.count >> 48 != 0)
    return ProtocolError(peer_);
  bytes_ = offer.count * SizeOf(offer.dtype);
  if (call_->options->compare_bytes_only
          ? bytes_ > tensor.bytes()
          : offer.dtype != tensor.dtype() || offer.count != tensor.count() ||
                message_->key != opaque_name_) {
    const int rank = operation.group().rank;
    return Status(Code::kMismatch,
                  fmt::format("rank {} sent {} with tag {}, but rank {} expected {}", peer_,
                              Elements(offer.count, offer.dtype, message_->key), offer.tag, rank,
                              Elements(tensor.count(), tensor.dtype(), opaque_name_)),
                  {std::min(peer_, rank), std::max(peer_, rank)});
  }
  if ((message_->header.flags & Offer::kHasPayload) == 0) {
    mailbox_->Answer(peer_, number_, &operation);
    return Progress::kPiecesFollow;
  }
  if (message_->header.payload_bytes != bytes_) return ProtocolError(peer_);
  if (DeviceRun* device = operation.device(); !buffers.strided_outputs.empty()) {
    Unpack(message_->payload, tensor, 0, bytes_);
  } else if (device == nullptr) {
    CachedCopy(buffers.outputs[0], message_->payload, bytes_);
  } else if (bytes_ > 0) {
    device->Upload(message_->payload, bytes_, buffers.outputs[0]);
  }
  mailbox_->GiveRoom(peer_, bytes_);
  return Progress::kDelivered;
}

bool Transfer::Needs(int rank, const Port& port) const {
  return rank == peer_ && (message_ == nullptr || port.unfinished_sends > 0);
}

void Transfer::Clear() {
  if (message_ != nullptr) Release(std::exchange(message_, nullptr));
}

}  // namespace plait
