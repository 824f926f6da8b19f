// Which workers a cluster has, and where they listen.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "plait/status.h"

namespace plait {

// What a cluster file says.
struct ClusterSpec {
  // JSON that maps each job to a list of "host:port", or to an object of them by task number. That
  // may also stand under "cluster", as in TensorFlow's TF_CONFIG. An error gives its line.
  static Result<ClusterSpec> Parse(std::string_view json);
  static Result<ClusterSpec> Read(const std::string& path);

  // Gives "host:port", or an error that says which tasks there are.
  Result<std::string> AddressOf(const std::string& job, int task) const;

  std::map<std::string, std::map<int, std::string>> jobs;  // Addresses, by job and task.

  // The process that a TF_CONFIG was written for, if it says.
  std::string own_job;
  int own_task = -1;
};

}  // namespace plait
