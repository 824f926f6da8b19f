#include "collective/mismatch.h"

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
  if (differ(&Signature::kind)) return "the kind of call";
  std::vector<std::string_view> fields;
  if (differ(&Signature::count)) fields.emplace_back("the length");
  if (differ(&Signature::dtype)) fields.emplace_back("the type");
  if (differ(&Signature::op)) fields.emplace_back("the operator");
  if (differ(&Signature::root)) fields.emplace_back("the root");
  if (differ(&Signature::algorithm)) fields.emplace_back("the algorithm");
  return fields.empty() ? "the details of the call" : fmt::format("{}", fmt::join(fields, " and "));
}

}  // namespace

Statement Statement::Of(const Signature& signature, std::string_view description) {
  Statement statement = {signature, {}};
  description.copy(statement.text, sizeof statement.text);
  return statement;
}

Status ExplainMismatch(std::span<const Statement> statements) {
  std::vector<Party> parties;
  for (int rank = 0; const Statement& statement : statements) {
    // Invalid calls all have one signature, and differ in their causes.
    auto party = std::ranges::find_if(parties, [&](const Party& known) {
      return known.statement->signature == statement.signature &&
             (statement.signature.kind != Collective::kRefused ||
              TextOf(*known.statement) == TextOf(statement));
    });
    if (party == parties.end()) party = parties.insert(party, {&statement, {}});
    party->ranks.push_back(rank++);
  }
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
