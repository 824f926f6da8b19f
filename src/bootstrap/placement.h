// A process's place in its job, from what its launcher has put in the environment.
#pragma once

#include <string>
#include <string_view>

#include "bootstrap/name_service.h"

namespace plait {

struct Placement {
  // The innermost launcher counts: RANK as torchrun sets it, then mpirun, srun and an indexed Job
  // of Kubernetes. Under none, the process is alone.
  static Result<Placement> FromEnvironment();
  // For one who need not find the others.
  static Result<int> RankFromEnvironment();

  int rank = 0;
  int size = 1;
  bool launched = false;

  // Where rank 0 keeps the store: one of these three says.
  std::string socket_name;  // If all are on one host.
  std::string host;
  NameService names = NameService::kNone;

  // Only the name "localhost" speaks for one host, and Kubeflow gives that to rank 0 alone.
  bool may_span_hosts = false;

  int port = 0;  // With `host`: the one that it takes unless PLAIT_PORTS forbids that.
};

// Of a list as Slurm writes it, like "gpu[01-04,7],login".
struct NodeList {
  static Result<NodeList> Parse(std::string_view text);

  std::string first;
  bool several = false;
};

}  // namespace plait
