// Making a group of some of another's ranks. It opens nothing: the two share their runtime.
#pragma once

#include <optional>

#include "collective/member.h"

namespace plait {

// See Group::Subgroup and Group::Split. `handle` is one on `parent`.
Result<Group> MakeSubgroup(Member& parent, const std::vector<int>& ranks,
                           const SubgroupOptions& options);
Result<std::optional<Group>> SplitGroup(const Group& handle, Member& parent, int color, int order);

}  // namespace plait
