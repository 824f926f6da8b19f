// `plait trace merge`.
#pragma once

#include <string>
#include <vector>

#include "plait/status.h"

namespace plait::cli {

// A folder stands for the traces in it. Writes Chrome's trace format, and prints who was waited
// for.
Status MergeTraces(const std::vector<std::string>& paths, const std::string& output);

}  // namespace plait::cli
