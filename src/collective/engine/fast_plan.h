// A small call, worked out down to offsets, so that the fast path can repeat it without checking,
// signing or planning it again.
#pragma once

#include <memory>
#include <vector>

#include "collective/algorithms/plan.h"
#include "collective/call.h"

namespace plait {

struct GroupState;

// Offsets and sizes are in bytes.
struct FastPlan {
  // For plain calls, all that their validity, their signature and their plan depend on.
  struct Key {
    bool operator==(const Key&) const = default;

    std::size_t input_count = 0;
    std::size_t output_count = 0;
    int root = 0;
    Collective kind = Collective::kRefused;
    DType dtype = DType::kBytes;
    ReduceOp op = ReduceOp::kSum;
  };
  // What goes with the signature to a peer of the exchange, and what comes with the peer's.
  struct Flow {
    int rank = 0;
    std::size_t send_at = 0;
    std::size_t send_bytes = 0;
    std::size_t receive_bytes = 0;
  };
  struct Store {
    const Step* step = nullptr;
    std::size_t input_at = 0;
    std::size_t output_at = 0;
    std::size_t count = 0;  // Of elements.
  };

  Key key;
  Signature signature;
  std::shared_ptr<const Plan> plan;  // Null if the call is invalid, or not all inline.
  std::vector<Flow> flows;           // In the order of the exchange.
  std::vector<Store> stores;
};

// Those of a group's latest kinds of call.
class FastPlans {
 public:
  // Null unless the call can take the fast path. It lasts until the next Find.
  const FastPlan* Find(GroupState& group, const Call& call);

 private:
  const FastPlan* Add(GroupState& group, const Call& call, const FastPlan::Key& key);

  std::vector<FastPlan> plans_;
  std::size_t made_ = 0;
};

// Whether the call has no options but, at most, a timeout.
bool HasPlainOptions(const Call& call);
// Whether it is contiguous host memory with numbers in it.
bool IsPlain(const Tensor& tensor);

}  // namespace plait
