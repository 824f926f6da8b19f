// Numbers as users write them. All allow white space around, and units in any letter case.
#pragma once

#include <charconv>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

#include "base/wording.h"

namespace plait {

// Nothing unless the whole text is one decimal number in that range.
template <typename T>
std::optional<T> ParseNumber(std::string_view text, T least,
                             T most = std::numeric_limits<T>::max()) {
  text = Trim(text);
  T value{};
  const char* const begin = text.data();
  const char* const end = begin + text.size();
  const auto [stop, error] = std::from_chars(begin, end, value);
  if (error != std::errc() || stop != end) return std::nullopt;
  return value >= least && value <= most ? std::optional(value) : std::nullopt;
}

// "30", "30s", "500 ms", "2min" or "1.5h". It is not negative, and may be infinite.
std::optional<double> ParseSeconds(std::string_view text);

// "4096", "4K", "1.5G", "512 MB" or "2GiB", all in powers of 1,024. It is below 2^63.
std::optional<std::uint64_t> ParseBytes(std::string_view text);

}  // namespace plait
