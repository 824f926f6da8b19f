// Pieces of error messages, and reading the words that users type.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plait/status.h"

namespace plait {

// "rank 2", "rank 0 and rank 3", "rank 1 to rank 6 and rank 9". `ranks` must ascend.
std::string NameRanks(std::span<const int> ranks);

// "; did you mean \"matmul\"?", with the nearest of `names`. Empty if there are none.
std::string SuggestNearest(std::string_view given, std::span<const std::string_view> names);

// Without the white space around it.
std::string_view Trim(std::string_view text);
std::string Lower(std::string_view text);

// It gives at least one word.
std::vector<std::string> Split(std::string_view text, char separator);

template <typename... Args>
[[gnu::cold]] Status Invalid(fmt::format_string<Args...> format, Args&&... args) {
  return {Code::kInvalidArgument, fmt::format(format, std::forward<Args>(args)...)};
}

Status NotOneOf(std::string_view what, std::string_view given,
                std::span<const std::string_view> names);

// The enumerator that `given` names, in any letter case, or an error that lists the good names.
template <typename Enum>
Result<Enum> Choose(std::string_view what, std::string_view given,
                    std::span<const std::string_view> names) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i] == given) return static_cast<Enum>(i);
  }
  const auto found = std::ranges::find(names, Lower(Trim(given)));
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  return NotOneOf(what, given, names);
}

// Safe for values from the wire.
template <typename Enum>
std::string_view NameOf(Enum value, std::span<const std::string_view> names) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "unknown";
}

}  // namespace plait
