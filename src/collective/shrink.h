// Going on with the ranks that remain. They agree on who they are over the old overlay, and each
// then starts a new runtime, so that neither a dropped rank nor a broken link can reach the new
// group.
#pragma once

#include <memory>

#include "collective/member.h"

namespace plait {

Result<std::shared_ptr<Group::Impl>> ShrinkMember(Member& old, const CallOptions& options);

}  // namespace plait
