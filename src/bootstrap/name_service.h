// The service by which one process of an mpirun leaves a short text for the others. It is how they
// find rank 0 on another host. It involves no barrier, so the program may use MPI as well.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "plait/status.h"

namespace plait {

enum class NameService : std::uint8_t {
  kNone,
  kPmi,   // MPICH's, in text on an inherited socket.
  kPmix,  // Open MPI's, through a library that is loaded when it is needed.
};

// Both must be without spaces and "=". The first use signs the process in until it exits.
Status Publish(NameService service, const std::string& name, const std::string& text);
// Nothing if it has not been published yet.
Result<std::optional<std::string>> LookUp(NameService service, const std::string& name);

}  // namespace plait
