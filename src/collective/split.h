// Splitting a group. Each new group has a node of its own, so that it fails and closes by itself.
#pragma once

#include <optional>

#include "plait/init.h"

namespace plait {

// `options` are those with which the parent was joined.
Result<std::optional<Group>> SplitGroup(const Group& parent, InitOptions options, int color,
                                        int order);

}  // namespace plait
