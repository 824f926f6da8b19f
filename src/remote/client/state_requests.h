// How a client asks workers about their shared state, and waits for the answers.
#pragma once

#include "remote/client/driver.h"
#include "table/json.h"

namespace plait::eager {

using table::Json;

// By the first device of a worker, which serves them.
using Requests = std::map<std::string, Json>;

std::string ServerOf(const std::string& device);
// Those of all workers, in the same order for every client.
std::vector<std::string> Servers(const Cluster& cluster);
Requests ToAll(const std::vector<std::string>& servers, const Json& request);

// Sends them at once, and gives the answers. `value` is that of a new variable.
Result<Requests> Ask(const Cluster& cluster, const Requests& requests,
                     const std::optional<plait::Operand>& value = {});
// The same, but it waits for nothing, and so serves after an error or an interruption.
void Tell(const Cluster& cluster, const Requests& requests);

template <typename T>
Result<T> AwaitResult(const Cluster& cluster, const Future<T>& future) {
  PLAIT_RETURN_IF_ERROR(Internals::DriverOf(cluster).Await(future));
  return future.Wait();
}

// It fails only if it is interrupted.
Status Pause(const Cluster& cluster, Duration time);

// What the workers have under one name.
struct Listed {
  Json spec;
  std::map<std::size_t, Json> shards;

  // 0 unless a shard has been sealed.
  std::int64_t identity() const;
  // Fails unless every shard is there, and of one table.
  Status CheckWhole(const std::string& name) const;
};

std::map<std::string, Listed> Collate(const Requests& listings);

// The CPUs that a name matches. An empty one stands for the job "ps", or without that for all.
Result<std::vector<std::string>> MatchingCpus(const Cluster& cluster, const std::string& pattern);

// "a table of width 32 with adagrad", "a variable of float32 (4,)"
std::string DescribeSpec(const Json& spec);

// Fails if the client has a name open that `listed` lacks.
Status CheckNoneLost(const Cluster& cluster, const std::map<std::string, Listed>& listed);

}  // namespace plait::eager
