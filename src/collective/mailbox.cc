#include "collective/mailbox.h"

#include <algorithm>

#include "collective/operation.h"
#include "plait/group.h"

namespace plait {
namespace {

constexpr std::uint64_t kRoom = 64 << 20;
constexpr std::uint64_t kRoomWorthTelling = 1 << 20;
constexpr std::uint64_t kRoomForAnOffer = 256;

bool Wants(const Operation& receive, int rank, const Message& offer) {
  const Call& call = receive.call();
  return (call.root == rank || call.root == kAnySource) &&
         call.tag == std::bit_cast<Offer>(offer.header.words).tag;
}

}  // namespace

void Mailbox::AddSend(Operation& send) {
  sends_[send.transfer().number()] = &send;
  unoffered_[send.call().root].push_back(&send);
}

bool Mailbox::MayOffer(const Operation& send) const {
  return unoffered_.at(send.call().root).front() == &send;
}

void Mailbox::OnOffered(const Operation& send) {
  const auto waiting = unoffered_.find(send.call().root);
  if (waiting == unoffered_.end()) return;
  std::list<Operation*>& queue = waiting->second;
  if (const auto own = std::ranges::find(queue, &send); own != queue.end()) queue.erase(own);
  if (queue.empty()) {
    unoffered_.erase(waiting);
  } else {
    queue.front()->Wake();
  }
}

bool Mailbox::TakeRoom(int rank, std::size_t bytes) {
  std::uint64_t& taken = room_taken_[rank];
  if (taken + kRoomForAnOffer + bytes > kRoom) return false;
  taken += kRoomForAnOffer + bytes;
  return true;
}

void Mailbox::GiveRoom(int rank, std::size_t bytes) {
  std::uint64_t& freed = room_freed_[rank] += kRoomForAnOffer + bytes;
  if (freed < kRoomWorthTelling) return;
  Outgoing answer = {.header = {.type = kAnswerMessage, .words = {0, std::exchange(freed, 0), 0}}};
  port_.Send(rank, answer);
}

void Mailbox::AddReceive(Operation& receive) {
  const auto offer = std::ranges::find_if(
      offers_, [&](const auto& held) { return Wants(receive, held.first, *held.second); });
  if (offer == offers_.end()) return receives_.push_back(&receive);
  receive.Accept(offer->first, offer->second);
  offers_.erase(offer);
}

void Mailbox::Answer(int rank, std::uint64_t transfer, Operation* receive) {
  if (receive != nullptr) answered_[{rank, transfer}] = receive;
  Outgoing answer = {
      .header = {.type = kAnswerMessage, .words = {receive != nullptr, 0, transfer}}};
  port_.Send(rank, answer);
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
    room_taken_[rank] -= std::min(room_taken_[rank], header.words[1]);
  }
  if (operation == nullptr || !operation->Accept(rank, message)) Release(message);
}

void Mailbox::OnOffer(int rank, Message* message) {
  const auto receive = std::ranges::find_if(
      receives_, [&](const Operation* posted) { return Wants(*posted, rank, *message); });
  if (receive == receives_.end()) return offers_.push_back({rank, message});
  (*receive)->Accept(rank, message);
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
    std::erase(receives_, &operation);
  }
}

void Mailbox::Drop() {
  for (const auto& [rank, message] : std::exchange(offers_, {})) Release(message);
}

void Mailbox::Decline() {
  for (const auto& [rank, message] : std::exchange(offers_, {})) {
    const bool waits = (message->header.flags & Offer::kHasPayload) == 0;
    const std::uint64_t transfer = message->header.words[2];
    Release(message);
    if (waits) Answer(rank, transfer, nullptr);
  }
}

}  // namespace plait
