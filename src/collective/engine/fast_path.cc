#include "collective/engine/fast_path.h"

#include <algorithm>

namespace plait {

std::size_t FastCollective::Send() const {
  const std::byte* input = call_.input ? call_.input.tensors[0].data() : nullptr;
  Outgoing outgoing = {.header = {.group = group_.id,
                                  .type = kSignatureMessage,
                                  .cpu = CurrentCpu(),
                                  .words = plan_.signature.words()},
                       .now_or_never = true};
  if (plan_.flows.size() > 1 && SendsOnePayload(call_.kind)) outgoing.content = peers_.NewContent();
  std::size_t sent = 0;
  for (const FastPlan::Flow& flow : plan_.flows) {
    outgoing.payload = flow.send_bytes > 0 ? input + flow.send_at : nullptr;
    outgoing.header.payload_bytes = static_cast<std::uint32_t>(flow.send_bytes);
    Link* link = peers_.link(group_.members[flow.rank]);
    if (link == nullptr || !link->Send(outgoing)) break;
    ++sent;
  }
  return sent;
}

// A poll takes out of the links what an earlier look has seen in them, so each look starts anew.
Arrival FastCollective::Look() {
  for (const auto& early = group_.ordered.early; seen_ < early.size(); ++seen_) {
    const auto [rank, message] = early[seen_];
    if (early_[rank] == nullptr) early_[rank] = message;
  }
  Arrival arrival = Arrival::kComplete;
  for (const FastPlan::Flow& flow : plan_.flows) {
    messages_[flow.rank] = early_[flow.rank];
    if (early_[flow.rank] != nullptr) continue;
    const int peer = group_.members[flow.rank];
    const auto [message, needs_poll] = peers_.link(peer)->Peek();
    if (message == nullptr) {
      arrival = std::max(arrival, needs_poll ? Arrival::kNeedsPoll : Arrival::kAwaited);
    } else if (const Header& header = message->header; header.group != group_.id ||
                                                       header.type != kSignatureMessage ||
                                                       header.key_bytes != 0) {
      arrival = Arrival::kNeedsPoll;
    } else {
      peers_.cpus()[peer] = header.cpu;
      messages_[flow.rank] = message;
    }
  }
  return arrival;
}

bool FastCollective::AwaitsOnlyOtherCpus() const {
  return std::ranges::all_of(group_.pattern.peers, [&, own = CurrentCpu()](int rank) {
    return messages_[rank] != nullptr || peers_.cpus()[group_.members[rank]] != own;
  });
}

bool FastCollective::Agreed() const {
  const Signature common = plan_.signature.Common();
  std::uint64_t balance = plan_.signature.count;
  for (const FastPlan::Flow& flow : plan_.flows) {
    const Header& header = messages_[flow.rank]->header;
    const auto signature = std::bit_cast<Signature>(header.words);
    if (header.type != kSignatureMessage || header.flags != 0 ||
        header.payload_bytes != flow.receive_bytes || signature.Common() != common) {
      return false;
    }
    balance += signature.count;
  }
  return !Pairwise(common.kind) || balance == 0;
}

void FastCollective::Store() const {
  const Reduction reduction = {plan_.signature.dtype, call_.op,
                               call_.op == ReduceOp::kMean ? group_.size() : 1};
  for (const FastPlan::Store& store : plan_.stores) {
    const std::byte* sources[Topology::kMostAllPairs];
    std::size_t count = 0;
    for (const int rank : store.step->sources) {
      sources[count++] = rank == kOwnInput ? call_.input.tensors[0].data() + store.input_at
                                           : messages_[rank]->payload;
    }
    CombineSources(reduction, store.step->final_op, {sources, count},
                   call_.output.tensors[0].data() + store.output_at, store.count);
  }
}

bool FastCollective::Finish() {
  if (!Agreed()) return false;
  Store();
  Stream& stream = group_.ordered;
  stream.early.RemoveIf([&](const auto& early) { return early_[early.first] == early.second; });
  for (const FastPlan::Flow& flow : plan_.flows) Release(messages_[flow.rank]);
  ++stream.submitted;
  ++stream.ended;
  stream.last_ended = call_.kind;
  return true;
}

bool FastReceive::Fits(const GroupState& group, const PeerTable& peers, const Call& call) {
  const Tensor& tensor = call.output.tensors[0];
  return call.root >= 0 && call.root < group.size() && call.root != group.rank &&
         peers.link(group.members[call.root]) != nullptr && HasPlainOptions(call) &&
         IsPlain(tensor) && !tensor.read_only() && tensor.bytes() <= kLargestInlinePayload;
}

Arrival FastReceive::Look() {
  offer_ = group_.mailbox.OldestOffer(call_.tag, call_.root);
  in_mailbox_ = offer_ != nullptr;
  if (in_mailbox_) return Arrival::kComplete;
  const auto [message, needs_poll] = peers_.link(peer_)->Peek();
  if (message == nullptr) return needs_poll ? Arrival::kNeedsPoll : Arrival::kAwaited;
  const Header& header = message->header;
  if (header.group != group_.id || header.type != kOfferMessage ||
      std::bit_cast<Offer>(header.words).tag != call_.tag) {
    return Arrival::kNeedsPoll;
  }
  peers_.cpus()[peer_] = header.cpu;
  offer_ = message;
  return Arrival::kComplete;
}

bool FastReceive::Finish() {
  const Tensor& tensor = call_.output.tensors[0];
  const Header& header = offer_->header;
  const auto offer = std::bit_cast<Offer>(header.words);
  if (header.flags != Offer::kHasPayload || header.key_bytes != 0 ||
      offer.dtype != tensor.dtype() || offer.count != tensor.count() ||
      header.payload_bytes != tensor.bytes()) {
    return false;
  }
  CachedCopy(tensor.data(), offer_->payload, tensor.bytes());
  if (in_mailbox_) group_.mailbox.TakeOldestOffer(call_.tag, call_.root);
  Release(offer_);
  group_.mailbox.GiveRoom(call_.root, tensor.bytes());
  return true;
}

}  // namespace plait
