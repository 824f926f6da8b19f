// One member's record of a group, and of the calls in it.
#pragma once

#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/fifo.h"
#include "collective/algorithms/topology.h"
#include "collective/diagnostics/trouble.h"
#include "collective/engine/exchange.h"
#include "collective/engine/fast_plan.h"
#include "collective/p2p/mailbox.h"

namespace plait {

class Operation;

// Calls that match by their order and run one after another: those with one key, or those with
// none. A rank sends a call's pieces only after the exchange, and its next signature only after the
// call, so the order on each link is enough to tell whose a message is.
struct Stream {
  static constexpr std::uint64_t kNoFailure = std::numeric_limits<std::uint64_t>::max();

  // Whether no further call can run.
  bool over() const { return ended >= fails_from; }
  // The place among `calls` of the first with this number or a later one.
  std::size_t PlaceOf(std::uint64_t number) const;
  void DropEarlyMessages() {
    while (!early.empty()) Release(early.Pop().second);
  }

  std::string key;
  Fifo<Operation*> calls;                // The first is running.
  Fifo<std::pair<int, Message*>> early;  // Messages, with their ranks, that no call wants yet.
  // Calls are numbered from 0. For a key the numbers are this member's alone.
  std::uint64_t submitted = 0;
  std::uint64_t ended = 0;    // Calls that ran their course, be it to a mismatch.
  std::uint64_t awaited = 0;  // A thread has been seen waiting for the calls before this one.
  Collective last_ended = Collective::kBarrier;
  std::uint64_t fails_from = kNoFailure;
  Status failure;
};

struct GroupState {
  GroupState(PeerTable& peers, const Roster& roster, int job_rank, std::uint64_t group_id,
             std::string group_name, std::vector<int> job_ranks, Duration call_timeout);

  int size() const { return topology.size; }
  int GlobalRankOf(int other) const { return roster_.members[members[other]].global_rank; }
  // "rank 2 (host b, pid 4411)"
  std::string Describe(int other) const { return roster_.Describe(members[other], other); }
  // The last call without a key that has ended here: "all_reduce #811".
  std::string LastCall() const;
  bool SharesProcessWith(int other) const {
    return other != rank &&
           roster_.members[members[other]].task == roster_.members[members[rank]].task;
  }
  // Gives back the messages that no call has wanted.
  void DropMessages();
  std::shared_ptr<const Plan> PlanFor(const Signature& signature, const Call& call, bool on_device);

  const std::uint64_t id;
  const std::string name;
  const std::vector<int> members;  // Their ranks in the job.
  const std::vector<int> rank_of;  // By rank in the job; -1 for those outside the group.
  const int rank;
  const Duration timeout;
  const Topology topology;
  const ExchangePattern pattern;
  const bool has_fast_path;
  FastPlans fast_plans;

  Stream ordered;
  std::map<std::string, Stream, std::less<>> keyed;  // Those that are in use or have failed.
  Fifo<std::string> failed_keys;                     // Oldest first.

  Mailbox mailbox;
  std::map<std::uint64_t, Stream> transfers;  // One for each send and receive in flight.
  std::uint64_t transfers_made = 0;
  // The same in their queues, which have one kind, one other rank and one tag; and then by number.
  std::map<std::tuple<Collective, int, int, std::uint64_t>, Operation*> transfer_queues;

  Troubles troubles;
  std::size_t in_flight = 0;
  std::uint64_t last_used = 0;  // Rises among a rank's groups with each call without a key.
  TimePoint shrinking_since = kNever;
  bool closed = false;
  // How often a subgroup has been made, by a hash of its name and members.
  std::map<std::uint64_t, std::uint64_t> subgroups_made;

 private:
  const Roster& roster_;
  std::map<std::array<std::uint64_t, 5>, std::shared_ptr<const Plan>> plans_;
  std::size_t cached_lanes_ = 0;
};

}  // namespace plait
