// The spans of a member's calls.
#pragma once

#include "base/tracer.h"
#include "collective/operation.h"

namespace plait {

// `mesh` is the same on all members, and differs from that of any other mesh.
std::uint64_t BeginSpan(Tracer& tracer, std::uint64_t mesh, const Operation& operation);
void EndSpan(Tracer& tracer, std::uint64_t mesh, const Operation& operation);

}  // namespace plait
