// Names like "/job:worker/task:1/device:CPU:0", of which any part may be left out.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "plait/status.h"

namespace plait {

struct DeviceName {
  // Also takes the short "cpu:0" for the last part, and TensorFlow's "/replica:0".
  static Result<DeviceName> Parse(std::string_view text);

  // Whether `full` has all that this says.
  bool Matches(const DeviceName& full) const;
  // What this says, and for the rest what `outer` says.
  DeviceName Within(const DeviceName& outer) const;
  // What both say, unless they contradict each other.
  std::optional<DeviceName> And(const DeviceName& other) const;
  std::string ToString() const;

  bool operator==(const DeviceName&) const = default;

  std::string job;
  int task = -1;
  std::string type;  // In capitals.
  int index = -1;
};

// Letters, digits, "_", "-" and ".".
bool IsJobName(std::string_view name);

}  // namespace plait
