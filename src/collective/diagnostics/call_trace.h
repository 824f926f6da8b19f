// The spans of a member's calls.
#pragma once

#include "base/tracer.h"
#include "collective/engine/operation.h"

namespace plait {

// `job` is the same on all members, and differs from that of any other job.
std::uint64_t BeginSpan(Tracer& tracer, std::uint64_t job, const Operation& operation);
void EndSpan(Tracer& tracer, std::uint64_t job, const Operation& operation);

}  // namespace plait
