#include "collective/diagnostics/stall.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/hash.h"
#include "base/wording.h"

namespace plait {
namespace {

std::uint64_t HashOfKey(const Operation& operation) {
  return Hash().Add(operation.group().id).AddAll(operation.stream().key).value();
}

std::string Sentence(std::span<const int> ranks, std::string_view one, std::string_view many,
                     std::string_view rest) {
  return fmt::format("{} {} {}", NameRanks(ranks), ranks.size() > 1 ? many : one, rest);
}

Stall Find(const Operation& operation, std::span<const Activity> activities) {
  const GroupState& group = operation.group();
  const bool transfer = IsTransfer(operation.call().kind);
  if (operation.phase() != Operation::Phase::kExchanging && operation.AwaitsDevice()) {
    return {{group.rank},
            fmt::format("the device of rank {} has not finished its work", group.rank)};
  }
  std::vector<int> missing;
  std::vector<int> silent;
  for (int rank = 0; rank < group.size(); ++rank) {
    const Activity& activity = activities[group.members[rank]];
    if (rank == group.rank || (transfer && rank != operation.transfer().peer())) continue;
    if (activity.state == Activity::State::kSilent) {
      silent.push_back(rank);
    } else if (transfer ? operation.phase() == Operation::Phase::kMatching
                        : operation.phase() == Operation::Phase::kExchanging &&
                              HasNotMade(activity, operation)) {
      missing.push_back(rank);
    }
  }
  if (!missing.empty() || (transfer && operation.transfer().peer() < 0)) {
    std::string text =
        transfer && missing.empty()
            ? "no rank has made the matching call"
            : Sentence(missing, "has", "have",
                       transfer ? "not made the matching call" : "not made the call");
    missing.insert(missing.end(), silent.begin(), silent.end());
    std::ranges::sort(missing);
    return {std::move(missing), std::move(text)};
  }
  if (!silent.empty()) return {silent, Sentence(silent, "does", "do", "not answer")};
  std::vector<int> awaited = operation.Awaited();
  std::ranges::sort(awaited);
  return {awaited, fmt::format("all have made the call, but data is still due between it and {}",
                               NameRanks(awaited))};
}

// Ranks that are doing the same share a row.
std::string Rows(const GroupState& group, std::span<const Activity> activities,
                 std::span<const int> culprits, bool of_culprits) {
  constexpr std::size_t kMostRows = 8;
  std::vector<std::pair<std::string, std::vector<int>>> rows;
  std::size_t unlisted = 0;
  const auto in_namesake = [&](const Activity::CallSummary& call) {
    return call.group != group.id && call.group_name == group.name;
  };
  for (int rank = 0; rank < group.size(); ++rank) {
    if (std::ranges::binary_search(culprits, rank) != of_culprits) continue;
    const Activity& activity = activities[group.members[rank]];
    std::string doing = activity.Describe(group.id, false);
    if (std::ranges::any_of(activity.calls, in_namesake))
      doing += " (another group of that name, perhaps with other ranks)";
    const auto row = std::ranges::find(rows, doing, &decltype(rows)::value_type::first);
    if (row != rows.end()) {
      row->second.push_back(rank);
    } else if (rows.size() < kMostRows) {
      rows.push_back({doing, {rank}});
    } else {
      ++unlisted;
    }
  }
  std::string text;
  for (const auto& [doing, ranks] : rows) {
    text +=
        fmt::format("\n  {}: {}{}",
                    of_culprits && ranks.size() == 1 ? group.Describe(ranks[0]) : NameRanks(ranks),
                    doing, of_culprits ? "  <--" : "");
  }
  return unlisted == 0 ? text : fmt::format("{}\n  and {} more", text, unlisted);
}

}  // namespace

void AddCall(const Operation& operation, bool own, TimePoint now, Activity& activity) {
  const GroupState& group = operation.group();
  activity.Add({operation.Title(), own ? group.id : Activity::kElsewhere, group.name,
                now - std::min(operation.started, now)});
  if (own && !operation.stream().key.empty() && activity.keys.size() < Activity::kMostKeys) {
    activity.keys.push_back(HashOfKey(operation));
  }
}

bool HasNotMade(const Activity& activity, const Operation& operation) {
  if (activity.state != Activity::State::kKnown) return false;
  if (!operation.stream().key.empty()) {
    return activity.keys.size() < Activity::kMostKeys &&
           std::ranges::count(activity.keys, HashOfKey(operation)) == 0;
  }
  const auto progress =
      std::ranges::find(activity.groups, operation.group().id, &Activity::Progress::group);
  return progress == activity.groups.end() || progress->made <= operation.number();
}

std::string DescribeLinks(const PeerTable& peers) {
  constexpr std::size_t kMostRuns = 12;
  std::map<std::string_view, std::vector<int>> by_kind;
  for (const int rank : peers.open()) by_kind[peers.link(rank)->kind()].push_back(rank);
  std::vector<std::string> kinds;
  for (auto& [kind, ranks] : by_kind) {
    std::ranges::sort(ranks);
    std::vector<std::string> runs;
    for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
      while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
      runs.push_back(first == last ? std::to_string(ranks[first])
                                   : fmt::format("{}-{}", ranks[first], ranks[last]));
    }
    if (runs.size() > kMostRuns) {
      runs.resize(kMostRuns);
      runs.back() = "...";
    }
    kinds.push_back(fmt::format("{} {}", kind, fmt::join(runs, ",")));
  }
  return fmt::format("{}", fmt::join(kinds, "; "));
}

Stall Stall::Of(const Operation& operation, std::span<const Activity> activities) {
  const Operation& running = *operation.stream().calls.front();
  Stall stall = Find(running, activities);
  if (&running != &operation) {
    stall.text = fmt::format("it is queued behind {}, for which {}", running.Title(), stall.text);
  }
  stall.text += ':';
  for (const bool of_culprits : {false, true}) {
    stall.text += Rows(operation.group(), activities, stall.culprits, of_culprits);
  }
  return stall;
}

}  // namespace plait
