#include "base/wording.h"

#include <fmt/format.h>

#include <vector>

namespace plait {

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

Status NotOneOf(std::string_view what, std::string_view given,
                std::span<const std::string_view> names) {
  return {Code::kInvalidArgument,
          fmt::format("{} is \"{}\", but must be one of: {}", what, given, fmt::join(names, ", "))};
}

}  // namespace plait
