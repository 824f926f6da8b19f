// The survivors' agreement on who they are. It is one round of Paxos over the overlay's notices.
//
// The *leader* is the lowest rank that has not departed, so it only ever moves up, and its rank
// serves as the ballot.
//
//   follow   each rank names its leader, and gives the addresses of its next node
//   propose  the leader, once all who remain follow it: the latest proposal that it has seen, since
//            that may have been decided somewhere; or else all who remain
//   accept   each rank, if the proposal is its leader's
//   decide   the leader, once all who remain have accepted
//
// Nobody takes a step unless those who remain are a *quorum*: more than half of the ranks not known
// to have exited, or half of them with the lowest. Two sides of a cut cannot both be one.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "node/overlay.h"
#include "node/roster.h"

namespace plait {

struct Addresses {
  std::string unix_address;
  std::string tcp_address;
};

struct Survivors {
  std::shared_ptr<const Roster> roster;  // In their old order, each a task of its own.
  int rank = 0;
  // Whether a rank was left out that may still be running, and has yet to learn of that.
  bool dropped_any = false;
};

// Lives on the scheduler.
class Agreement {
 public:
  Agreement(Overlay& overlay, const Roster& roster, int rank)
      : overlay_(overlay), roster_(roster), rank_(rank) {}

  // At most once. Until then this rank only listens, and the others wait for it.
  void Join(Addresses next, Promise<Survivors> promise);
  // Fails the promise, unless it has been kept. A deadline gains the ranks that are missing.
  void GiveUp(const Status& why);
  // The ranks for whose joining this one waits.
  std::vector<int> Missing() const;

  void OnNotice(const Notice& notice);
  void OnDeparture() { Advance(); }

 private:
  enum class Step : std::uint8_t { kFollow, kPropose, kAccept, kDecide };
  struct Vote {
    int follows = -1;
    int accepted = -1;
    Addresses next;
  };

  void Say(Step step, int leader, std::string_view members = {});
  void Note(int origin, std::string_view body);
  void Advance();
  Status CheckQuorum() const;
  bool AllWhoRemain(int Vote::* field, int leader) const;
  void Finish(Result<Survivors> outcome);
  Result<Survivors> Decided() const;

  Overlay& overlay_;
  const Roster& roster_;
  const int rank_;
  Addresses next_;
  std::optional<Promise<Survivors>> promise_;
  std::vector<Vote> votes_;  // By rank, once there is one.
  int proposer_ = -1;
  std::string proposal_;  // A byte for each rank: 1 if it is a member.
  std::string decision_;
};

}  // namespace plait
