// Workers in other processes, over gRPC. This is the library plait::rpc.
#pragma once

#include "plait/cluster.h"
#include "plait/cluster_spec.h"

namespace plait {

// Joins workers that are running, or about to. If `spec` names its own task, then that, the others
// of its job and the chief may be trainers, and are joined only if a worker already answers there.
Result<Cluster> Connect(const ClusterSpec& spec, const ClusterOptions& options = {});

// Starts so many worker processes for each job, on loopback and with a token. They end with the
// cluster, and never outlive this process. They can load plug-ins, but not take `workers.ops`.
Result<Cluster> StartLocalCluster(const std::map<std::string, int>& jobs,
                                  const WorkerOptions& workers = {},
                                  const ClusterOptions& options = {});

// Asks one worker, by the address and with PLAIT_TOKEN.
Result<WorkerStats> AskWorker(const std::string& address);

// Which task a worker is, and where it listens.
struct ServerOptions {
  std::string job = "worker";
  int task = 0;
  // Port 0 picks a free one. Any host but loopback needs a token.
  std::string listen = "127.0.0.1:0";
  // Where that is all addresses: the host by which other workers reach this one. The default is the
  // address of PLAIT_IFNAME, or of the first interface.
  std::string outward_host;
  std::optional<std::string> token;  // Overrides PLAIT_TOKEN.
  WorkerOptions worker;
};

// A worker inside this process: what `plait worker` runs.
class Server {
 public:
  // Returns once it listens.
  static Result<Server> Start(const ServerOptions& options);
  Server(Server&&) noexcept;
  // Tells its clients, frees what they hold, and waits for the kernels that are running.
  ~Server();

  const std::string& address() const;  // With the port that it got.
  // The host by which others reach it, even if it listens at all addresses.
  const std::string& outward_host() const;

 private:
  struct Impl;
  explicit Server(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

}  // namespace plait
