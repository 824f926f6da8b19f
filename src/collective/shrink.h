// Going on with the ranks that remain. They agree on who they are over the old node, and each then
// starts a new member, so that nothing of the old group can reach the new.
#pragma once

#include <memory>

#include "collective/member.h"

namespace plait {

Result<std::shared_ptr<Member>> ShrinkMember(Member& old, const CallOptions& options);

}  // namespace plait
