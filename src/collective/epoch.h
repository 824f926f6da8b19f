// A group's next epoch: without the ranks that have gone, and perhaps with newcomers. Those who
// remain agree on the members over the old overlay, and each then starts a new runtime, so that
// neither a dropped rank nor a broken link can reach the new group.
#pragma once

#include <memory>

#include "collective/member.h"

namespace plait {

Result<std::shared_ptr<Group::Impl>> ShrinkMember(Member& old, const CallOptions& options);
// Null if nobody waits, and `old` goes on.
Result<std::shared_ptr<Group::Impl>> GrowMember(Member& old, const CallOptions& options);

// Starts `runtime`, which listens at this rank's addresses. The member has yet to greet.
// `had_cores` says whether cores have sufficed so far.
Result<std::shared_ptr<Group::Impl>> EnterEpoch(const std::shared_ptr<Runtime>& runtime,
                                                const Survivors& survivors,
                                                const Settings& settings,
                                                const InitOptions& options, bool had_cores,
                                                int threads);

// All must return the group that was agreed on, so a failure in greeting is its first call's.
// `await` returns early only with a reason not to wait any longer.
void GreetEpoch(Member& member, const std::function<Status(const Future<>&)>& await);

}  // namespace plait
