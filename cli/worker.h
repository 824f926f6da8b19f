// `plait worker`.
#pragma once

#include "plait/rpc.h"

namespace plait::cli {

struct WorkerCommand {
  std::string cluster;
  std::string save_cluster;
  std::string job;
  int task = -1;
  std::string listen;
  ServerOptions server;
  int parent = 0;     // It ends with this process, which must be its parent.
  int ready_fd = -1;  // Where it says that it listens, or why not, instead of printing that.
};

// Serves until SIGTERM or SIGINT.
Status RunWorker(const WorkerCommand& command);

}  // namespace plait::cli
