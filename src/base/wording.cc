#include "base/wording.h"

#include <fmt/format.h>

#include <algorithm>
#include <locale>
#include <numeric>
#include <vector>

namespace plait {
namespace {

std::size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t changed = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({changed, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string SuggestNearest(std::string_view given, std::span<const std::string_view> names) {
  constexpr std::size_t kLongestCompared = 256;
  if (names.empty()) return "";
  const auto distance = [&](std::string_view name) {
    return EditDistance(given.substr(0, kLongestCompared), name);
  };
  return fmt::format("; did you mean \"{}\"?", *std::ranges::min_element(names, {}, distance));
}

std::string NameRanks(std::span<const int> ranks) {
  constexpr std::size_t kShortestRun = 5;
  constexpr std::size_t kMostParts = 32;
  std::vector<std::string> parts;
  std::size_t first = 0;
  while (first < ranks.size() && parts.size() < kMostParts) {
    std::size_t end = first + 1;
    while (end < ranks.size() && ranks[end] == ranks[end - 1] + 1) ++end;
    if (end - first >= kShortestRun) {
      parts.push_back(fmt::format("rank {} to rank {}", ranks[first], ranks[end - 1]));
      first = end;
    } else {
      parts.push_back(fmt::format("rank {}", ranks[first++]));
    }
  }
  if (first < ranks.size()) parts.push_back(fmt::format("{} more", ranks.size() - first));
  if (parts.size() < 2) return parts.empty() ? "no rank" : parts.front();
  return fmt::format("{} and {}", fmt::join(parts.begin(), parts.end() - 1, ", "), parts.back());
}

std::string_view Trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string Lower(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = std::tolower(letter, std::locale::classic());
  return lower;
}

std::vector<std::string> Split(std::string_view text, char separator) {
  std::vector<std::string> words(1);
  for (const char letter : text)
    letter == separator ? void(words.emplace_back()) : words.back().push_back(letter);
  return words;
}

Status NotOneOf(std::string_view what, std::string_view given,
                std::span<const std::string_view> names) {
  return {Code::kInvalidArgument,
          fmt::format("{} is \"{}\", but must be one of: {}", what, given, fmt::join(names, ", "))};
}

}  // namespace plait
