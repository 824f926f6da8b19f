// PyTorch's device "plait". Each of its indices stands for one device of one cluster.
#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "plait/cluster.h"

namespace plait::remote {

// A device index has eight bits.
inline constexpr int kMostPlaces = 127;

struct Place {
  bool IsGpu() const { return options.device.find("/device:GPU:") != std::string::npos; }

  Cluster cluster;
  const void* owner;  // The same for all places of one cluster.
  OpOptions options;
  c10::Device device;
  bool in_process;
};

using PlacePtr = std::shared_ptr<const Place>;

// Tensors keep their place when its index is given to another.
void SetPlace(int index, PlacePtr place);
// A device without an index is the thread's current one.
PlacePtr PlaceOf(c10::Device device);

// Tells PyTorch of the device. It has one stream, and no events to wait for, since a worker orders
// ops by the storages that they use.
void RegisterDevice();

}  // namespace plait::remote
