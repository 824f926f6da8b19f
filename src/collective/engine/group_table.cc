#include "collective/engine/group_table.h"

namespace plait {

std::optional<GroupTable::Failure> GroupTable::Add(const std::shared_ptr<GroupState>& group) {
  GroupState& added = *(groups_[group->id] = group);
  const auto kept = early_by_group_.extract(added.id);
  if (!kept) return std::nullopt;
  Early early = std::move(*kept.mapped());
  early_.erase(kept.mapped());
  for (const auto& [peer, message] : early.greetings) {
    const int rank = added.rank_of[peer];
    rank < 0 ? Release(message) : added.ordered.early.Push({rank, message});
  }
  return std::move(early.failure);
}

void GroupTable::Remove(const GroupState& group) {
  last_found_ = nullptr;
  groups_.erase(group.id);
}

GroupTable::Early& GroupTable::EarlyOf(std::uint64_t group) {
  constexpr std::size_t kMostEarlyGroups = 4096;
  if (const auto found = early_by_group_.find(group); found != early_by_group_.end())
    return *found->second;
  if (early_.size() == kMostEarlyGroups) ForgetOldest();
  return *(early_by_group_[group] = early_.insert(early_.end(), {group}));
}

void GroupTable::Keep(int peer, Message* greeting) {
  auto& greetings = EarlyOf(greeting->header.group).greetings;
  if (greetings.size() == ExchangePattern::kMostPeers) return Release(greeting);
  greetings.emplace_back(peer, greeting);
}

void GroupTable::Keep(std::uint64_t group, Failure failure) {
  if (Early& early = EarlyOf(group); !early.failure) early.failure = std::move(failure);
}

void GroupTable::ForgetOldest() {
  for (const auto& [peer, message] : early_.front().greetings) Release(message);
  early_by_group_.erase(early_.front().group);
  early_.pop_front();
}

void GroupTable::DropMessages() {
  while (!early_.empty()) ForgetOldest();
  for (const auto& [id, group] : groups_) group->DropMessages();
}

}  // namespace plait
