// One member's data links, and what it knows of each peer's fate.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "node/node.h"
#include "transport/adaptive_copy.h"

namespace plait {

class PeerTable {
 public:
  // A peer that has departed, or whose link is down, or both.
  struct Trouble {
    int rank = 0;
    std::optional<Departure> departure;
    TimePoint departed_at;
    Status link_failure;
    TimePoint link_failed_at;
  };

  PeerTable(Node& node, const Clock& clock, int size)
      : node_(node), clock_(clock), links_(size), requested_(size), cpus_(size, -1) {}

  // Null until the link has opened. It stays, even once closed.
  Link* link(int rank) const { return links_[rank].get(); }

  // Whether the link is there. If not, asks for it.
  bool Reach(int rank) {
    if (links_[rank] != nullptr) return true;
    if (!requested_[rank]) node_.RequestLink(rank);
    requested_[rank] = true;
    return false;
  }

  // A fresh number for Outgoing::content.
  std::uint64_t NewContent() { return ++last_content_; }

  // For writing to mapped memory. What it learns lasts from call to call.
  AdaptiveCopy& copier() { return copier_; }
  // The same for an output that is too large for the cache.
  AdaptiveCopy& output_copier() { return output_copier_; }

  // Where each peer ran when it last sent, or -1.
  std::span<int> cpus() { return cpus_; }

  void OnLink(LinkEvent event);
  void OnLinkClosed(int rank);
  void OnDeparture(Departure departure);

  void Withdraw(Client* client) const;
  // Destroys the links.
  void Clear();

  // The ranks whose links are open.
  const std::vector<int>& open() const { return open_; }
  // In the order in which they came to light.
  const std::vector<Trouble>& troubles() const { return troubles_; }

 private:
  Trouble& TroubleOf(int rank);
  void NoteLinkFailure(int rank, Status why);

  Node& node_;
  const Clock& clock_;
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<bool> requested_;
  std::vector<int> cpus_;
  std::vector<int> open_;
  std::vector<Trouble> troubles_;
  std::uint64_t last_content_ = 0;
  AdaptiveCopy copier_;
  AdaptiveCopy output_copier_{FetchingCopy};
};

}  // namespace plait
