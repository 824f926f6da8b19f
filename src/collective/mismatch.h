// The error for ranks that disagree. Once the exchange has found a disagreement, the ranks gather
// each other's statements, and each words the same table from them.
#pragma once

#include <span>
#include <string_view>

#include "collective/call.h"

namespace plait {

// What one rank passed. It crosses the wire as it is.
struct Statement {
  static Statement Of(const Signature& signature, std::string_view description);

  Signature signature;
  char text[488];  // Padded with zeros, and cut if need be.
};

// `statements` are in rank order. Blames the minority, or everybody if there is no largest party.
Status ExplainMismatch(std::span<const Statement> statements);

}  // namespace plait
