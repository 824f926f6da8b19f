// The devices of a cluster. A device keeps its number for as long as the cluster lasts.
#pragma once

#include <map>
#include <vector>

#include "tensor/device_name.h"

namespace plait::graph {

struct Directory {
  struct Device {
    DeviceName name;
    std::string text;
    int worker = 0;
    int index = 0;  // In its worker; -1 if that has come back without it.
  };

  // Notes the devices that a worker has now, and gives their numbers in the worker's order.
  std::vector<int> Enter(DeviceName task, int worker, int cpus, int gpus,
                         const std::string& why_no_gpus);

  // Completes a name: with `preferred` if that matches, and else with the first device that does,
  // where those of the job "worker" come before all others, and CPUs before GPUs. The error
  // suggests the nearest name.
  Result<int> Choose(const DeviceName& wanted, int preferred = -1) const;

  std::vector<Device> devices;
  std::map<int, std::string> no_gpus;  // By worker: why it has none.
};

}  // namespace plait::graph
