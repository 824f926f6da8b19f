// One rank's data links, which all its groups share.
#pragma once

#include <memory>
#include <vector>

#include "membership/control_plane.h"
#include "transport/shm/adaptive_copy.h"

namespace plait {

class PeerTable final : private BufferOwner {
 public:
  PeerTable(ControlPlane& control, int size)
      : control_(control), links_(size), peers_(size), cpus_(size, -1) {}

  // Null until the link has opened. It stays, even once closed.
  Link* link(int rank) const { return links_[rank].get(); }

  // Whether the link is there. If not, asks for it.
  bool Reach(int rank) {
    if (links_[rank] != nullptr) return true;
    if (!std::exchange(peers_[rank].requested, true)) control_.RequestLink(rank);
    return false;
  }
  // Whether the link has been asked for, and may still come.
  bool Opening(int rank) const {
    return peers_[rank].requested && links_[rank] == nullptr && !peers_[rank].down;
  }

  // Sends a bare header, for which no call waits. Needs the link.
  void Post(int rank, const Header& header);

  // A fresh number for Outgoing::content.
  std::uint64_t NewContent() { return ++last_content_; }

  // For writing to mapped memory. What it learns lasts from call to call.
  AdaptiveCopy& copier() { return copier_; }
  // The same for an output that is too large for the cache.
  AdaptiveCopy& output_copier() { return output_copier_; }

  Team& team() { return *team_; }

  // Where each peer ran when it last sent, or -1.
  std::span<int> cpus() { return cpus_; }

  void OnLink(int rank, std::unique_ptr<Link> link);
  // The link has closed, cannot be opened, or has been given up.
  void OnLinkDown(int rank);
  void OnDeparture(const Departure& departure);
  // Counts the peer's closes of groups: 1 when one is announced, and -1 when it has come.
  void CountCloses(int rank, int change);

  // Whether a link needs polling even with no call in flight: something that was posted waits in
  // it, or a rank that leaves a group or the job waits for it to be read.
  bool has_chores() const { return chores_ > 0; }
  // Whether destroying the link now could lose a send that the peer still wants.
  bool Draining(int rank) const;
  void MakeRoom();
  // Looks for the links of ranks that have departed having closed.
  void CheckDeparted();

  void Withdraw(BufferOwner* owner) const;
  // Destroys the links, and disbands the team.
  void Clear();

  // The ranks whose links are open.
  const std::vector<int>& open() const { return open_; }

 private:
  struct Peer {
    bool requested = false;
    bool down = false;
    bool exited = false;
    bool lost = false;
    bool chore = false;
    int closes_due = 0;
    int unsent = 0;  // Of what was posted.
  };

  void OnSent(std::uint32_t rank) override;
  void ReviewChore(int rank);

  ControlPlane& control_;
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<Peer> peers_;
  std::vector<int> cpus_;
  std::vector<int> open_;
  int chores_ = 0;
  std::uint64_t last_content_ = 0;
  const std::unique_ptr<Team> team_ = std::make_unique<Team>();
  AdaptiveCopy copier_;
  AdaptiveCopy output_copier_ = AdaptiveCopy::ToMemory();
};

}  // namespace plait
