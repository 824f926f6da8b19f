// Numbers that users write.
#pragma once

#include <charconv>
#include <limits>
#include <optional>
#include <string_view>

namespace plait {

// Nothing unless the whole text is one number in that range.
template <typename T>
std::optional<T> ParseNumber(std::string_view text, T least,
                             T most = std::numeric_limits<T>::max()) {
  T value{};
  const char* const begin = text.data();
  const char* const end = begin + text.size();
  const auto [stop, error] = std::from_chars(begin, end, value);
  if (error != std::errc() || stop != end) return std::nullopt;
  return value >= least && value <= most ? std::optional(value) : std::nullopt;
}

}  // namespace plait
