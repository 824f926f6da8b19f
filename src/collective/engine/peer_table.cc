#include "collective/engine/peer_table.h"

#include <algorithm>

#include "base/cores.h"

namespace plait {

void PeerTable::Post(int rank, const Header& header) {
  Outgoing outgoing = {.header = header, .owner = this, .cookie = static_cast<std::uint32_t>(rank)};
  outgoing.header.cpu = CurrentCpu();
  if (links_[rank]->Send(outgoing)) return;
  ++peers_[rank].unsent;
  ReviewChore(rank);
}

void PeerTable::OnSent(std::uint32_t rank) {
  --peers_[rank].unsent;
  ReviewChore(static_cast<int>(rank));
}

void PeerTable::OnLink(int rank, std::unique_ptr<Link> link) {
  peers_[rank].requested = true;
  links_[rank] = std::move(link);
  open_.push_back(rank);
  ReviewChore(rank);
}

void PeerTable::OnLinkDown(int rank) {
  if (links_[rank] != nullptr && !links_[rank]->closed().ok()) std::erase(open_, rank);
  peers_[rank].requested = peers_[rank].down = true;
  ReviewChore(rank);
}

void PeerTable::OnDeparture(const Departure& departure) {
  Peer& peer = peers_[departure.rank];
  (departure.exited() ? peer.exited : peer.lost) = true;
  ReviewChore(departure.rank);
}

void PeerTable::CountCloses(int rank, int change) {
  peers_[rank].closes_due += change;
  ReviewChore(rank);
}

void PeerTable::ReviewChore(int rank) {
  Peer& peer = peers_[rank];
  const bool chore = links_[rank] != nullptr && !peer.down && !peer.lost &&
                     (peer.exited || peer.closes_due > 0 || peer.unsent > 0);
  chores_ += static_cast<int>(chore) - static_cast<int>(std::exchange(peer.chore, chore));
}

bool PeerTable::Draining(int rank) const {
  const Peer& peer = peers_[rank];
  return links_[rank] != nullptr && !peer.down && !peer.exited && !peer.lost &&
         links_[rank]->Draining();
}

void PeerTable::MakeRoom() {
  for (const int rank : open_) links_[rank]->MakeRoom();
}

void PeerTable::CheckDeparted() {
  for (const int rank : open_) {
    if (peers_[rank].exited || peers_[rank].lost) links_[rank]->CheckPeer();
  }
}

void PeerTable::Withdraw(BufferOwner* owner) const {
  for (const std::unique_ptr<Link>& link : links_) {
    if (link) link->Withdraw(owner);
  }
}

void PeerTable::Clear() {
  team_->Disband();
  open_.clear();
  for (int rank = 0; rank < std::ssize(links_); ++rank) {
    links_[rank].reset();
    OnLinkDown(rank);
  }
}

}  // namespace plait
