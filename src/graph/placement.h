// Which nodes run, and on which device.
#pragma once

#include <span>

#include "graph/directory.h"
#include "graph/draft.h"

namespace plait::graph {

inline constexpr int kPruned = -1;
inline constexpr int kFloating = -2;

// By node, a device or one of the two values above. Arguments stay where they are, and whatever
// touches a variable goes to it. Any other node gets what it asked for, completed by `scope`, then
// by the device of its first input, and then by the directory.
Result<std::vector<int>> Place(const Draft& draft, const Directory& directory,
                               std::span<const int> argument_devices, const DeviceName& scope);

}  // namespace plait::graph
