#include "collective/group_state.h"

#include "base/log.h"
#include "collective/planner.h"

namespace plait {
namespace {

std::vector<int> Invert(const std::vector<int>& members, int mesh_size) {
  std::vector<int> rank_of(mesh_size, -1);
  for (int rank = 0; const int member : members) rank_of[member] = rank++;
  return rank_of;
}

}  // namespace

GroupState::GroupState(const Roster& roster, int mesh_rank, std::uint64_t group_id,
                       std::string group_name, std::vector<int> mesh_ranks, Duration call_timeout)
    : id(group_id),
      name(std::move(group_name)),
      members(std::move(mesh_ranks)),
      rank_of(Invert(members, roster.size())),
      rank(rank_of[mesh_rank]),
      timeout(call_timeout),
      topology(Topology::Of(roster, members)),
      pattern(ExchangeSteps(topology, rank)),
      express_bytes(ExpressBytes(topology)) {}

std::shared_ptr<const Plan> GroupState::PlanFor(const Signature& signature,
                                                const CallOptions& options) {
  if (const auto found = plans_.find(signature.words()); found != plans_.end())
    return found->second;
  constexpr std::size_t kMostCachedLanes = 4096;  // About a megabyte.
  if (cached_lanes_ > kMostCachedLanes) {
    plans_.clear();
    cached_lanes_ = 0;
  }
  auto plan = std::make_shared<const Plan>(MakePlan(topology, rank, signature, options));
  if (LogEnabled(LogLevel::kDebug) && !plan->lanes.empty()) {
    Log(LogLevel::kDebug, "rank {}: {} of {} {}: {}", rank, Name(signature.kind), signature.count,
        Name(signature.dtype), plan->ToString());
  }
  cached_lanes_ += plan->lanes.size() + 1;
  return plans_[signature.words()] = std::move(plan);
}

}  // namespace plait
