// A newcomer's way into a job that is running.
#pragma once

#include <memory>

#include "collective/member.h"

namespace plait {

// Waits at one of `addresses` until the members admit this process. If none answers at first, it
// gives null, unless it must `insist`.
Result<std::shared_ptr<Group::Impl>> JoinAt(std::span<const std::string> addresses, bool insist,
                                            const Settings& settings, const InitOptions& options);

}  // namespace plait
