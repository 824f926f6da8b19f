// Reading environment variables. White space around a value is dropped, an empty one counts as
// unset, and a bad one is an error that quotes it and says what would be good.
#pragma once

#include <cstdlib>
#include <string_view>

#include "base/number.h"
#include "base/wording.h"

namespace plait {

inline constexpr int kLastPort = 65535;

inline std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : Trim(value);
}

inline bool IsSet(const char* name) { return !Variable(name).empty(); }

inline Status BadVariable(const char* name, std::string_view good) {
  return Invalid("{} is {}, but must be {}", name,
                 IsSet(name) ? fmt::format("\"{}\"", Variable(name)) : "not set", good);
}

inline Result<int> WholeVariable(const char* name, int least, int most) {
  if (const auto number = ParseNumber(Variable(name), least, most)) return *number;
  return BadVariable(name, fmt::format("a whole number from {} to {}", least, most));
}

}  // namespace plait
