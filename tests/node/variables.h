// Environment variables for the length of one call.
#pragma once

#include <cstdlib>
#include <map>
#include <string>

#include "plait/status.h"

namespace plait {

using Variables = std::map<std::string, std::string>;

template <typename T>
Result<T> With(const Variables& variables) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  Result<T> result = T::FromEnvironment();
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  return result;
}

}  // namespace plait
