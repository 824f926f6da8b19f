// One rank's open groups, and what has come for those that it has yet to make.
//
// The members of a subgroup make it each in their own time. Its call #0 is a barrier, so only that
// call's signatures, or the news of its failure, can come early.
#pragma once

#include <list>
#include <map>
#include <memory>

#include "collective/engine/group_state.h"

namespace plait {

class GroupTable {
 public:
  struct Failure {
    int origin = 0;  // Like all ranks here, in the job.
    Status cause;
  };

  // The group gets the signatures that were kept for it. Returns the failure that was, if any.
  std::optional<Failure> Add(const std::shared_ptr<GroupState>& group);
  void Remove(const GroupState& group);

  GroupState* Find(std::uint64_t id) {
    if (last_found_ != nullptr && last_found_->id == id) return last_found_;
    const auto found = groups_.find(id);
    return found == groups_.end() ? nullptr : last_found_ = found->second.get();
  }
  const std::map<std::uint64_t, std::shared_ptr<GroupState>>& all() const { return groups_; }

  // Both are for a group that is not found. Since it may never be made here, only so much is kept.
  void Keep(int peer, Message* greeting);
  void Keep(std::uint64_t group, Failure failure);

  // Gives back every message that no call has wanted.
  void DropMessages();

 private:
  struct Early {
    std::uint64_t group = 0;
    std::vector<std::pair<int, Message*>> greetings;
    std::optional<Failure> failure;
  };

  Early& EarlyOf(std::uint64_t group);
  void ForgetOldest();

  std::map<std::uint64_t, std::shared_ptr<GroupState>> groups_;
  GroupState* last_found_ = nullptr;
  std::list<Early> early_;  // Oldest first.
  std::map<std::uint64_t, std::list<Early>::iterator> early_by_group_;
};

}  // namespace plait
