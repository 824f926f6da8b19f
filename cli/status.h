// `plait status`.
#pragma once

#include <string>

#include "plait/status.h"

namespace plait::cli {

// `target` is the address of a rank or of a worker, or a cluster file.
Status ShowStatus(const std::string& target);

}  // namespace plait::cli
