#include "collective/engine/group_state.h"

#include <numeric>

#include "base/log.h"
#include "collective/algorithms/planner.h"
#include "collective/engine/operation.h"

namespace plait {
namespace {

std::vector<int> Invert(const std::vector<int>& members, int job_size) {
  std::vector<int> rank_of(job_size, -1);
  for (int rank = 0; const int member : members) rank_of[member] = rank++;
  return rank_of;
}

}  // namespace

std::size_t Stream::PlaceOf(std::uint64_t number) const {
  std::size_t first = 0;
  for (std::size_t end = calls.size(); first < end;) {
    const std::size_t middle = std::midpoint(first, end);
    calls[middle]->number() < number ? first = middle + 1 : end = middle;
  }
  return first;
}

GroupState::GroupState(PeerTable& peers, const Roster& roster, int job_rank, std::uint64_t group_id,
                       std::string group_name, std::vector<int> job_ranks, Duration call_timeout)
    : id(group_id),
      name(std::move(group_name)),
      members(std::move(job_ranks)),
      rank_of(Invert(members, roster.size())),
      rank(rank_of[job_rank]),
      timeout(call_timeout),
      topology(Topology::Of(roster, members)),
      pattern(ExchangeSteps(topology, rank)),
      has_fast_path(topology.size > 1 && topology.shared_memory && topology.all_pairs()),
      mailbox(peers, id, members),
      roster_(roster) {}

std::string GroupState::LastCall() const {
  if (ordered.ended <= 1) return "start-up (#0)";
  return fmt::format("{} #{}", Name(ordered.last_ended), ordered.ended - 1);
}

void GroupState::DropMessages() {
  mailbox.Drop();
  ordered.DropEarlyMessages();
  for (auto& [key, stream] : keyed) stream.DropEarlyMessages();
}

std::shared_ptr<const Plan> GroupState::PlanFor(const Signature& signature, const Call& call,
                                                bool on_device) {
  const auto [count, detail, rest] = signature.words();
  const std::array key = {count, detail, rest, HashOfParts(call), std::uint64_t{on_device}};
  if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
  constexpr std::size_t kMostCachedLanes = 4096;  // About a megabyte.
  if (cached_lanes_ > kMostCachedLanes) {
    plans_.clear();
    cached_lanes_ = 0;
  }
  auto plan =
      std::make_shared<const Plan>((on_device ? MakeDevicePlan : MakePlan)(topology, rank, call));
  if (LogEnabled(LogLevel::kDebug) && call.subject() != nullptr) {
    Log(LogLevel::kDebug, "rank {}: {}: {}", rank, plait::Describe(call), plan->ToString());
  }
  cached_lanes_ += plan->lanes.size() + plan->inline_lanes.size() + 1;
  return plans_[key] = std::move(plan);
}

}  // namespace plait
