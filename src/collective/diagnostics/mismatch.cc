#include "collective/diagnostics/mismatch.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/wording.h"

namespace plait {
namespace {

struct Party {
  const Statement* statement;
  std::vector<int> ranks;
  bool blamed = true;
};

std::string_view TextOf(const Statement& statement) {
  return {statement.text, strnlen(statement.text, sizeof statement.text)};
}

std::string Subject(const std::vector<Party>& parties) {
  const auto differ = [&](auto field) {
    return std::ranges::any_of(parties, [&](const Party& party) {
      return party.statement->signature.*field != parties[0].statement->signature.*field;
    });
  };
  const auto polls = [](const Party& party) {
    return party.statement->signature.root == kPollRoot;
  };
  if (differ(&Signature::kind) || std::ranges::any_of(parties, polls)) return "the kind of call";
  std::vector<std::string_view> fields;
  if (differ(&Signature::count)) fields.emplace_back("the length");
  if (differ(&Signature::dtype)) fields.emplace_back("the type");
  if (differ(&Signature::op)) fields.emplace_back("the operator");
  if (differ(&Signature::root)) fields.emplace_back("the root");
  if (differ(&Signature::algorithm)) fields.emplace_back("the algorithm");
  return fields.empty() ? "the details of the call" : fmt::format("{}", fmt::join(fields, " and "));
}

}  // namespace

Statements::Statements(const Call& call, const Signature& signature, std::string_view description,
                       int rank, int size) {
  constexpr int kMostWithFlows = 512;
  flows_ = size <= kMostWithFlows ? size : 0;
  std::byte* memory = memory_.Reserve(size * bytes_each());
  for (int other = 0; other < size; ++other) places_.push_back(memory + other * bytes_each());
  auto* own = new (places_[rank]) Statement{signature.Common(), {}};
  description.copy(own->text, sizeof own->text);
  for (std::size_t peer = 0; peer < flows_; ++peer) {
    new (places_[rank] + sizeof(Statement) + peer * sizeof(Flow))
        Flow(Pairwise(call.kind) ? FlowWith(call, rank, static_cast<int>(peer)) : Flow());
  }
}

const Statement& Statements::StatementOf(int rank) const {
  return *reinterpret_cast<const Statement*>(places_[rank]);
}

bool Statements::AnySkipped() const {
  for (int rank = 0; rank < std::ssize(places_); ++rank) {
    if (StatementOf(rank).signature.kind == Collective::kSkipped) return true;
  }
  return false;
}

const Flow& Statements::FlowOf(int rank, int peer) const {
  return reinterpret_cast<const Flow*>(places_[rank] + sizeof(Statement))[peer];
}

// At fault is the rank that is in every flow whose ends disagree; of two, not the root.
Status Statements::ExplainFlows() const {
  constexpr int kMostRows = 16;
  const auto size = static_cast<int>(flows_);
  std::vector<int> quarrels(size);
  int total = 0;
  std::string rows;
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      const std::uint64_t sent = FlowOf(from, to).sent;
      const std::uint64_t expected = FlowOf(to, from).expected;
      if (sent == expected) continue;
      ++quarrels[from];
      ++quarrels[to];
      if (++total > kMostRows) continue;
      rows += fmt::format("\n  rank {} sends {} to rank {}, which expects {}", from, sent, to,
                          expected);
    }
  }
  if (total > kMostRows) rows += fmt::format("\n  and {} more", total - kMostRows);
  const bool one_culprit = std::ranges::count(quarrels, total) > 0;
  std::vector<int> blamed;
  for (int rank = 0; rank < size; ++rank) {
    if (quarrels[rank] > 0 && (!one_culprit || quarrels[rank] == total)) blamed.push_back(rank);
  }
  const Signature& signature = StatementOf(0).signature;
  if (HasRoot(signature.kind) && one_culprit && blamed.size() == 2)
    std::erase(blamed, signature.root);
  const std::string who =
      blamed.size() == 1 ? NameRanks(blamed) + " disagrees with the others" : "the ranks disagree";
  return {Code::kMismatch, fmt::format("{} on the lengths of the parts:{}", who, rows),
          std::move(blamed)};
}

Status Statements::Explain() const {
  std::vector<Party> parties;
  for (int rank = 0; rank < std::ssize(places_); ++rank) {
    const Statement& statement = StatementOf(rank);
    // Invalid calls all have one signature, and differ in their causes.
    auto party = std::ranges::find_if(parties, [&](const Party& known) {
      return known.statement->signature == statement.signature &&
             (statement.signature.kind != Collective::kRefused ||
              TextOf(*known.statement) == TextOf(statement));
    });
    if (party == parties.end()) party = parties.insert(party, {&statement, {}});
    party->ranks.push_back(rank);
  }
  if (parties.size() == 1) return ExplainFlows();
  std::ranges::stable_sort(parties, std::greater(), [](const Party& p) { return p.ranks.size(); });

  const auto invalid = [](const Party& p) {
    return p.statement->signature.kind == Collective::kRefused;
  };
  const bool any_invalid = std::ranges::any_of(parties, invalid);
  const bool majority = parties.size() > 1 && parties[0].ranks.size() > parties[1].ranks.size();
  std::vector<int> blamed;
  for (Party& party : parties) {
    party.blamed = any_invalid ? invalid(party) : !majority || &party != parties.data();
    if (party.blamed) blamed.insert(blamed.end(), party.ranks.begin(), party.ranks.end());
  }
  std::ranges::sort(blamed);

  std::string text;
  if (any_invalid) {
    text = fmt::format("{} made an invalid call:", NameRanks(blamed));
  } else if (majority) {
    text = fmt::format("{} {} with the others on {}:", NameRanks(blamed),
                       blamed.size() == 1 ? "disagrees" : "disagree", Subject(parties));
  } else {
    text = fmt::format("the ranks disagree on {}:", Subject(parties));
  }
  constexpr std::size_t kMostRows = 16;
  for (const Party& party : std::span(parties).first(std::min(parties.size(), kMostRows))) {
    const bool marked = party.blamed && (any_invalid || majority);
    text += fmt::format("\n  {}: {}{}", NameRanks(party.ranks), TextOf(*party.statement),
                        marked ? "  <--" : "");
  }
  if (parties.size() > kMostRows)
    text += fmt::format("\n  and {} more", parties.size() - kMostRows);
  return {Code::kMismatch, std::move(text), std::move(blamed)};
}

}  // namespace plait
