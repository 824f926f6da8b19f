// For a program that loads this library only when it is needed, as the Python package does.
#pragma once

#include "plait/rpc.h"

namespace plait::rpc {

struct EntryPoints {
  decltype(&Connect) connect;
  decltype(&StartLocalCluster) start_local_cluster;
};

inline constexpr const char* kEntryPoints = "plait_rpc_entry_points";

}  // namespace plait::rpc
