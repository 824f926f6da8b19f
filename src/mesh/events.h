// What a mesh tells the layer above it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>

#include "transport/link.h"

namespace plait {

// The outcome of opening the data link to `peer`. Comes at most once for each.
struct LinkEvent {
  int peer = 0;
  Result<std::unique_ptr<Link>> link;
};

// A rank is out of the job. Comes at most once for each, perhaps for the rank that is told.
struct Departure {
  enum class How : std::uint8_t {
    kLeft,  // It said goodbye.
    kDied,  // Its connections closed without a goodbye.
    kLost,  // It went silent or cannot be reached, and may still be running.
  };

  int rank = 0;
  How how = How::kLeft;
  std::string detail;  // For kLeft the rank's own farewell, which the mesh does not read.
};

// What another rank passed to Mesh::Announce. Each rank's notices arrive in order, and before its
// goodbye.
struct Notice {
  int origin = 0;
  std::string body;
};

using MeshEvent = std::variant<LinkEvent, Departure, Notice>;

// Runs on the mesh's scheduler, and must not block.
using OnMeshEvent = std::function<void(MeshEvent)>;

}  // namespace plait
