// How the processes of a job find each other. A store is used during start-up only.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "plait/status.h"

namespace plait {

// A map that all processes of one job share. Each start-up needs an empty one: prefix the keys if
// what lies behind it is used twice. Whoever can read it can join a job that has no PLAIT_TOKEN.
class Store {
 public:
  // Set by a process that gives up on the start-up.
  static constexpr const char* kFailureKey = "plait/failure";
  // A process that has work to do before it can join may keep changing this value, to a line that
  // says what it does and any further lines. Each change starts the others' deadline anew.
  static constexpr const char* kPreparingKey = "plait/preparing";

  virtual ~Store() = default;

  // Values are binary, and a few hundred bytes long.
  virtual Status Set(const std::string& key, const std::string& value) = 0;
  // Gives nothing, without waiting, if the key has not been set.
  virtual Result<std::optional<std::string>> Get(const std::string& key) = 0;
};

// A thread-safe store for ranks that are threads of one process.
std::shared_ptr<Store> MakeMemoryStore();

}  // namespace plait
