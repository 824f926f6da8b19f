// The ops between a trainer's ids and the devices that have their rows.
//
// "table_route" makes the ids of all features unique, and gives each device its request, and last
// the *places*: the size of each device's answer, and then where in those each id's row will be.
// "table_combine" takes the places, the answers and the features, and gives each feature's rows.
// "table_spread" takes the places and the features, each followed by its gradient, and gives each
// device the sums for its rows. A feature is its ids, and its offsets and weights if it has them.
#pragma once

#include "plait/table.h"

namespace plait::kernels {

// The attribute "plan" of all three.
struct RoutingPlan {
  struct Table {
    std::int64_t width = 0;
    bool counted = false;
    Ints devices;  // By shard: which of the plan's.
  };
  struct Feature {
    std::int64_t table = 0;
    Pooling pooling = Pooling::kNone;
    bool offsets = false;
    bool weights = false;
  };

  static Result<RoutingPlan> Decode(const Attributes& attributes);
  // With the attribute "outputs".
  Attributes Encode(std::size_t outputs) const;

  std::int64_t devices = 0;
  std::vector<Table> tables;
  std::vector<Feature> features;
};

}  // namespace plait::kernels
