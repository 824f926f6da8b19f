// The error for ranks that disagree. Once the exchange has found a disagreement, the ranks gather
// each other's statements, and each words the same table from them.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/scratch.h"
#include "collective/call.h"

namespace plait {

// What one rank passed. It crosses the wire as it is, followed by a Flow for each rank.
struct Statement {
  Signature signature;
  char text[488];  // Padded with zeros, and cut if need be.
};

// Room for the statements of a group, with this rank's filled in.
class Statements {
 public:
  Statements() = default;
  Statements(const Call& call, const Signature& signature, std::string_view description, int rank,
             int size);

  std::size_t bytes_each() const { return sizeof(Statement) + flows_ * sizeof(Flow); }
  std::span<std::byte* const> places() const { return places_; }

  // These two once all have been gathered.
  bool AnySkipped() const;
  // Blames the minority, or everybody if there is no largest party.
  Status Explain() const;

 private:
  const Statement& StatementOf(int rank) const;
  const Flow& FlowOf(int rank, int peer) const;
  Status ExplainFlows() const;

  std::size_t flows_ = 0;  // None in a group so large that they would not fit in memory.
  Scratch memory_;
  std::vector<std::byte*> places_;
};

}  // namespace plait
