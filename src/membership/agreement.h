// The agreement of a group's survivors on the members of its next epoch. It is one round of Paxos
// over the overlay's notices.
//
// The *leader* is the lowest rank that has not departed, so it only ever moves up, and its rank
// serves as the ballot.
//
//   follow   each rank names its leader, and gives the addresses of its next membership. One that
//            grows the group adds the newcomers that wait at it
//   propose  the leader, once all who remain follow it: the latest proposal that it has seen, since
//            that may have been decided somewhere; or else all who remain, and if they all grow
//            the group, their newcomers
//   accept   each rank, if the proposal is its leader's
//   decide   the leader, once all who remain have accepted
//
// Nobody takes a step unless those who remain are a *quorum*: more than half of the ranks not known
// to have exited, or half of them with the lowest. Two sides of a cut cannot both be one.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "membership/overlay.h"
#include "membership/roster.h"

namespace plait {

struct Addresses {
  std::string unix_address;
  std::string tcp_address;
};

// The most newcomers of one epoch, which keeps a notice within a frame.
inline constexpr std::size_t kMostNewcomers = 512;

// What a rank brings to the next epoch.
struct Intent {
  Addresses next;
  std::optional<std::vector<Roster::Member>> newcomers;  // Null if it only shrinks the group.
};

struct Survivors {
  // In their old order, and then the newcomers. Each is a task of its own.
  std::shared_ptr<const Roster> roster;
  int rank = 0;
  // The ranks of the old job that were left out, may still be running, and have yet to learn of
  // that.
  std::vector<int> dropped;
  int newcomers = 0;
};

// A rank's entry into the agreement of one of its groups.
struct Candidacy {
  std::uint64_t group = 0;
  std::vector<int> members;  // Their ranks in the job. All other ranks here are the group's.
  int rank = 0;
  std::vector<int> left;  // Those that have closed the group.
  Intent intent;
};

// Lives on the scheduler. Until a rank has one, the others wait for it.
class Agreement {
 public:
  // The group whose agreement a notice belongs to.
  static std::uint64_t GroupOf(const Notice& notice);

  // `earlier` are the group's notices so far.
  Agreement(Overlay& overlay, const Roster& roster, Candidacy own, std::span<const Notice> earlier,
            Promise<Survivors> promise);

  // Fails the promise, unless it has been kept. A deadline gains the ranks that are missing.
  void GiveUp(const Status& why);
  // The ranks for whose joining this one waits.
  std::vector<int> Missing() const;

  void OnNotice(const Notice& notice);
  void OnDeparture() { Advance(); }
  void OnLeft(int rank);

 private:
  enum class Step : std::uint8_t { kFollow, kPropose, kAccept, kDecide };
  struct Vote {
    int follows = -1;
    int accepted = -1;
    Intent intent;
  };

  const Departure* DepartureOf(int rank) const;
  int size() const { return static_cast<int>(members_.size()); }
  void Say(Step step, int leader, std::string_view members = {});
  void Note(int job_rank, std::string_view body);
  void Advance();
  std::string FreshProposal() const;
  Status CheckQuorum() const;
  bool AllWhoRemain(int Vote::* field, int leader) const;
  void Finish(Result<Survivors> outcome);
  Result<Survivors> Decided() const;

  Overlay& overlay_;
  const Roster& roster_;
  const std::uint64_t group_;
  const std::vector<int> members_;
  const int rank_;
  const Intent intent_;
  std::unordered_map<int, int> rank_of_;
  std::map<int, Departure> left_;
  std::optional<Promise<Survivors>> promise_;
  std::vector<Vote> votes_;  // By rank.
  int proposer_ = -1;
  std::string proposal_;  // A byte for each rank, 1 if it is a member, and then the newcomers.
  std::string decision_;
};

}  // namespace plait
