// A table's options, complete and checked.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "plait/table_options.h"

namespace plait::table {

inline constexpr std::int64_t kWidest = 1 << 16;

struct Config {
  // Fills in the defaults. It throws for a field of the wrong type.
  static Result<Config> From(const nlohmann::json& given);
  nlohmann::json ToJson() const;
  TableOptions ToOptions() const;

  std::int64_t width = 0;
  Optimizer optimizer = Optimizer::kSgd;
  double lr = 0.01;
  std::int64_t seed = 0;
  double init_scale = 0.05;
  std::int64_t admit_after = 1;
  std::int64_t forget_after = 0;
  std::int64_t trainers = 1;
  double eps = 1e-8;
  double initial_accumulator = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double l1 = 0;
  double l2 = 0;
};

// Those that are set, but for the devices.
nlohmann::json ToJson(const TableOptions& options);
Status CheckRate(double lr);

}  // namespace plait::table
