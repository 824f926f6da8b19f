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
#include <optional>
#include <string>
#include <vector>

#include "plait/call_options.h"

namespace plait {

// Sources other than ranks: what this rank has of the piece.
inline constexpr int kOwnInput = -1;
inline constexpr int kOwnOutput = -2;

struct Step {
  bool gives_partial() const { return sources.size() > 1 && !final_op; }

  // With none, the step sends the input as it is. With one, it copies.
  std::vector<int> sources;
  bool final_op = false;
  std::vector<int> targets;
  // Whether targets may read the piece in place. Only if no later step can overwrite it before they
  // have; otherwise the next step waits until the links have taken their copies.
  bool lend = true;
  // Carries no data: a rank that reduces tells its sources that it has finished a piece. Without
  // that, they could run far ahead while it waits for the slowest. The last window needs none.
  bool credit = false;
  // Tell apart the flows between one pair of ranks.
  std::uint32_t receive_tag = 0;
  std::uint32_t send_tag = 0;
  // Whether its result is a partial sum of halves that goes to another host. See Partials.
  bool rounds = false;
  // Whether its targets are all on other hosts, and get its result in the plan's compression.
  bool compresses = false;
};

inline constexpr int kNoPart = -1;

struct Lane {
  // In elements, the same in the input's part and in the output's.
  std::size_t count = 0;
  std::size_t at = 0;
  int input_part = 0;
  int output_part = 0;
  std::vector<Step> steps;
};

using Lanes = std::vector<Lane>;

// How small lanes travel inside the exchange of signatures, and so cost no message of their own.
enum class Inlining : std::uint8_t {
  // They take one hop and have at most one flow to each rank: each flow joins that signature.
  kDirect,
  // They have no steps. Every rank merges them all, laid end to end, as the exchange doubles.
  kDoubling,
};

// How partial results are kept in the Widened type.
struct Widening {
  int headroom = 0;         // As for WidenScaled.
  float rounded_below = 0;  // The magnitude from which a step that rounds leaves an element alone.
};

struct Plan {
  std::string ToString() const;
  // In a long lane each thread of a Team gets a piece's worth at a time.
  std::size_t PieceOf(const Lane& lane) const {
    constexpr std::size_t kLongLane = 32;
    return lane.count >= kLongLane * piece ? piece * threads : piece;
  }

  Algorithm algorithm = Algorithm::kAuto;
  Inlining inlining = Inlining::kDirect;
  Lanes inline_lanes;
  Lanes lanes;            // The rest, which move after the exchange.
  std::size_t piece = 1;  // Elements.
  std::size_t threads = 1;
  // How many pieces of a lane may be under way. It bounds the memory of a call.
  std::size_t window = 1;
  std::optional<Widening> widening;
  Compression compression = Compression::kNone;
  // Whether partial results lie in scratch memory: if they are wide, or there is no output for
  // them.
  bool in_scratch = false;
  // Whether the output is too large for the cache, and so needs a copy that suits memory.
  bool streams = false;
  // What to do instead if every rank turns out to have mapped buffers. It gives the same bits.
  std::shared_ptr<const Plan> if_mapped;
};

}  // namespace plait
