#include "collective/p2p/mailbox.h"

#include <algorithm>

#include "collective/engine/operation.h"
#include "plait/group.h"

namespace plait {
namespace {

constexpr std::uint64_t kRoomForAnOffer = 256;

// The oldest entry with that tag and source, or the end.
template <typename Entries>
auto Oldest(Entries& entries, int tag, int source) {
  const auto first = entries.lower_bound({tag, source, 0});
  return first != entries.end() && first->first <= std::tuple(tag, source, UINT64_MAX)
             ? first
             : entries.end();
}

}  // namespace

void Mailbox::AddSend(Operation& send) {
  sends_[send.transfer().number()] = &send;
  unoffered_[{send.call().root, send.transfer().number()}] = &send;
}

bool Mailbox::MayOffer(const Operation& send) const {
  return unoffered_.lower_bound({send.call().root, 0})->second == &send;
}

void Mailbox::OnOffered(const Operation& send) {
  const int rank = send.call().root;
  if (unoffered_.erase({rank, send.transfer().number()}) == 0) return;
  const auto next = unoffered_.lower_bound({rank, 0});
  if (next != unoffered_.end() && next->first.first == rank) next->second->Wake();
}

bool Mailbox::TakeRoom(int rank, std::size_t bytes) {
  return credit_[rank].Spend(kRoomForAnOffer + bytes);
}

void Mailbox::ReturnRoom(int rank, std::size_t bytes) {
  credit_[rank].Regain(kRoomForAnOffer + bytes);
}

void Mailbox::GiveRoom(int rank, std::size_t bytes) {
  Refund& refund = refunds_[rank];
  if (!refund.Add(kRoomForAnOffer + bytes)) return;
  peers_.Post(members_[rank],
              {.group = group_, .type = kAnswerMessage, .words = {0, refund.Take(), 0}});
}

std::vector<int> Mailbox::BufferedTo() const {
  std::vector<int> ranks;
  ranks.reserve(credit_.size());
  for (const auto& [rank, credit] : credit_) ranks.push_back(members_[rank]);
  return ranks;
}

Message* Mailbox::OldestOffer(int tag, int source) const {
  const auto offer = Oldest(offers_, tag, source);
  return offer == offers_.end() ? nullptr : offer->second.second;
}

std::pair<int, Message*> Mailbox::TakeOldestOffer(int tag, int source) {
  const auto [place, offer] = *Oldest(offers_, tag, source);
  for (const int under : {offer.first, kAnySource}) offers_.erase({tag, under, std::get<2>(place)});
  return offer;
}

void Mailbox::AddReceive(Operation& receive) {
  const Call& call = receive.call();
  if (OldestOffer(call.tag, call.root) == nullptr) {
    receives_[{call.tag, call.root, receive.number()}] = &receive;
    return;
  }
  const auto [rank, message] = TakeOldestOffer(call.tag, call.root);
  receive.Accept(rank, message);
}

void Mailbox::Answer(int rank, std::uint64_t transfer, Operation* receive) {
  if (receive != nullptr) answered_[{rank, transfer}] = receive;
  peers_.Post(
      members_[rank],
      {.group = group_, .type = kAnswerMessage, .words = {receive != nullptr, 0, transfer}});
}

void Mailbox::OnMessage(int rank, Message* message) {
  const Header& header = message->header;
  if (header.type == kOfferMessage) return OnOffer(rank, message);
  Operation* operation = nullptr;
  if (header.type != kAnswerMessage) {
    operation = ReceiverOf(rank, header);
  } else if (const auto send = sends_.find(header.words[2]); send != sends_.end()) {
    operation = send->second;
  } else {
    credit_[rank].Regain(header.words[1]);
  }
  if (operation == nullptr || !operation->Accept(rank, message)) Release(message);
}

void Mailbox::OnOffer(int rank, Message* message) {
  const int tag = std::bit_cast<Offer>(message->header.words).tag;
  auto receive = Oldest(receives_, tag, rank);
  if (const auto any = Oldest(receives_, tag, kAnySource);
      any != receives_.end() &&
      (receive == receives_.end() || any->second->number() < receive->second->number())) {
    receive = any;
  }
  if (receive == receives_.end()) {
    ++offers_heard_;
    for (const int source : {rank, kAnySource})
      offers_[{tag, source, offers_heard_}] = {rank, message};
    return;
  }
  receive->second->Accept(rank, message);
  receives_.erase(receive);
}

Operation* Mailbox::ReceiverOf(int rank, const Header& piece) const {
  const auto found = answered_.find({rank, piece.words[2]});
  return found == answered_.end() ? nullptr : found->second;
}

void Mailbox::Remove(const Operation& operation) {
  if (operation.call().kind == Collective::kSend) {
    sends_.erase(operation.transfer().number());
    OnOffered(operation);
  } else if (operation.transfer().number() != 0) {
    answered_.erase({operation.transfer().peer(), operation.transfer().number()});
  } else {
    receives_.erase({operation.call().tag, operation.call().root, operation.number()});
  }
}

void Mailbox::Drop() {
  for (const auto& [place, offer] : std::exchange(offers_, {})) {
    if (std::get<1>(place) == kAnySource) Release(offer.second);
  }
}

void Mailbox::Decline() {
  for (const auto& [place, offer] : std::exchange(offers_, {})) {
    if (std::get<1>(place) != kAnySource) continue;
    const auto [rank, message] = offer;
    const bool waits = (message->header.flags & Offer::kHasPayload) == 0;
    const std::uint64_t transfer = message->header.words[2];
    Release(message);
    if (waits) Answer(rank, transfer, nullptr);
  }
}

}  // namespace plait
