// The names of tables, variables and checkpoints.
#pragma once

#include <string_view>

#include "plait/status.h"

namespace plait::table {

// 1 to 255 bytes of UTF-8, without control characters.
Status CheckName(std::string_view what, std::string_view name);
// The same for one that names a file or a folder inside another.
Status CheckFileName(std::string_view what, std::string_view name);

}  // namespace plait::table
