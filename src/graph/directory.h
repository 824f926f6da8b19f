// The devices of a cluster. A device keeps its number for as long as the cluster lasts.
#pragma once

#include <vector>

#include "tensor/device_name.h"

namespace plait::graph {

struct Directory {
  struct Device {
    DeviceName name;
    std::string text;
    int worker = 0;
    int index = 0;  // In its worker.
  };

  // Completes a name: with `preferred` if that matches, and else with the first device that does,
  // where those of the job "worker" come before all others. The error suggests the nearest name.
  Result<int> Choose(const DeviceName& wanted, int preferred = -1) const;

  std::vector<Device> devices;
};

}  // namespace plait::graph
