#include "collective/peer_table.h"

#include <algorithm>

namespace plait {

void PeerTable::OnLink(LinkEvent event) {
  requested_[event.peer] = true;
  if (!event.link.ok()) return NoteLinkFailure(event.peer, event.link.status());
  links_[event.peer] = *std::move(event.link);
  open_.push_back(event.peer);
}

void PeerTable::OnLinkClosed(int rank) {
  std::erase(open_, rank);
  NoteLinkFailure(rank, links_[rank]->closed());
}

void PeerTable::OnDeparture(Departure departure) {
  Trouble& trouble = TroubleOf(departure.rank);
  trouble.departure = std::move(departure);
  trouble.departed_at = clock_.Now();
}

void PeerTable::Withdraw(Client* client) const {
  for (const std::unique_ptr<Link>& link : links_) {
    if (link) link->Withdraw(client);
  }
}

void PeerTable::Clear() {
  open_.clear();
  for (std::unique_ptr<Link>& link : links_) link.reset();
}

PeerTable::Trouble& PeerTable::TroubleOf(int rank) {
  const auto found = std::ranges::find(troubles_, rank, &Trouble::rank);
  return found != troubles_.end() ? *found : troubles_.emplace_back(Trouble{.rank = rank});
}

void PeerTable::NoteLinkFailure(int rank, Status why) {
  Trouble& trouble = TroubleOf(rank);
  trouble.link_failure = std::move(why);
  trouble.link_failed_at = clock_.Now();
}

}  // namespace plait
