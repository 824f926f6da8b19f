// A plan is one rank's part in a collective, as plain data.
//
// It has *lanes*, each a range of elements with a list of *steps*. A lane is cut into *pieces*, and
// each piece goes through the steps in order, independently of other pieces and lanes. That is what
// pipelines every algorithm. A step combines the piece from its sources, stores the result in the
// output, and sends that to its targets.
//
// The order of a step's sources is the order of reduction, so results never depend on timing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "plait/call_options.h"

namespace plait {

// Sources other than ranks: what this rank has of the piece.
inline constexpr int kOwnInput = -1;
inline constexpr int kOwnOutput = -2;

struct Step {
  // With none, the step sends the input as it is. With one, it copies.
  std::vector<int> sources;
  bool final_op = false;
  std::vector<int> targets;
  // Whether targets may read the piece in place. Only if no later step can overwrite it before they
  // have; otherwise the next step waits until the links have taken their copies.
  bool lend = true;
  // Tell apart the flows between one pair of ranks.
  std::uint32_t receive_tag = 0;
  std::uint32_t send_tag = 0;
};

// In elements.
struct Lane {
  std::size_t count = 0;
  std::size_t input_at = 0;
  std::size_t output_at = 0;
  std::vector<Step> steps;
};

using Lanes = std::vector<Lane>;

// How a small call travels inside the exchange of signatures, and so costs no message of its own.
enum class Ride : std::uint8_t {
  kNone,
  // The lanes take one hop and have at most one flow to each rank: each flow joins that signature.
  kDirect,
  // Every rank merges a whole output as the exchange doubles. A lane says where the input belongs.
  kDoubling,
};

struct Plan {
  std::string ToString() const;

  Algorithm algorithm = Algorithm::kAuto;
  Lanes lanes;
  Ride ride = Ride::kNone;
  std::size_t piece = 1;  // Elements.
  // How many pieces of a lane may be under way. It bounds the memory of a call.
  std::size_t window = 1;
  // Whether pieces travel and accumulate in the Widened type, and are narrowed once at the end.
  bool widened = false;
  // What to do instead if every rank turns out to have mapped buffers. It gives the same bits.
  std::shared_ptr<const Plan> if_mapped;
};

}  // namespace plait
