// How the command reads the values of its options. Each of these rewrites a value as people type it
// into the plain number that CLI11 takes, or refuses it with an error that quotes it.
#pragma once

#include <CLI/CLI.hpp>
#include <climits>
#include <cstdlib>

#include "base/number.h"

namespace plait::cli {

template <typename Parse>
CLI::Validator Reading(std::string good, Parse parse) {
  return {[good = std::move(good), parse](std::string& text) {
            const auto value = parse(text);
            if (!value) return fmt::format("\"{}\" is not {}", text, good);
            text = fmt::format("{}", *value);
            return std::string();
          },
          ""};
}

// Left to itself, CLI11 takes 010 for eight.
inline CLI::Validator Whole(int least = INT_MIN, int most = INT_MAX) {
  const std::string range = least == INT_MIN  ? ""
                            : most == INT_MAX ? fmt::format(" from {} on", least)
                                              : fmt::format(" from {} to {}", least, most);
  return Reading("a whole number" + range, [=](const std::string& text) -> std::optional<int> {
    char* end = nullptr;
    const bool hexadecimal = Lower(Trim(text)).starts_with("0x");
    const long number = std::strtol(text.c_str(), &end, hexadecimal ? 16 : 10);
    if (end == text.c_str() || !Trim(end).empty() || number < least || number > most)
      return std::nullopt;
    return static_cast<int>(number);
  });
}

inline CLI::Validator Bytes() { return Reading("a size like 512M or 1.5G", ParseBytes); }

inline CLI::Validator TimeSpan(double least, double most) {
  return Reading(fmt::format("a time from {} to {} seconds, like 0.5 or 30s", least, most),
                 [=](std::string_view text) {
                   const std::optional<double> seconds = ParseSeconds(text);
                   return seconds >= least && seconds <= most ? seconds : std::nullopt;
                 });
}

// For a word of the command's own, and for a name of the user's.
inline CLI::Validator Word() {
  return Reading("", [](std::string_view text) { return std::optional(Lower(Trim(text))); });
}
inline CLI::Validator Trimmed() {
  return Reading("", [](std::string_view text) { return std::optional(std::string(Trim(text))); });
}

}  // namespace plait::cli
