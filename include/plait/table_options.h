// What a table is made with.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "plait/status.h"

namespace plait {

enum class Optimizer : std::uint8_t { kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kFtrl };

// sgd, adagrad, rowwise_adagrad, adam and ftrl.
std::string_view Name(Optimizer optimizer);
Result<Optimizer> ParseOptimizer(std::string_view name);

// A new table needs a width, and has defaults for the rest. One that exists must agree with all
// that is given, except for `lr`.
struct TableOptions {
  std::optional<std::int64_t> width;  // Of a row, in float32.
  // A full or partial name. The table is sharded over all CPU devices that match: by default those
  // of the job "ps", or without one all.
  std::string devices;
  std::optional<Optimizer> optimizer;  // SGD.
  std::optional<double> lr;            // 0.01.
  // A new row is uniform within `init_scale` of zero, and depends only on the seed and its id.
  std::optional<std::int64_t> seed;  // 0.
  std::optional<double> init_scale;  // 0.05.
  // An id gets a row once lookups have seen it so often.
  std::optional<std::int64_t> admit_after;  // 1.
  // An id is forgotten after so many updates of the table in which it was not used.
  std::optional<std::int64_t> forget_after;  // 0, which is never.
  // Above 1, an update waits for those of so many clients, and their sum is applied once.
  std::optional<std::int64_t> trainers;  // 1.

  std::optional<double> eps;                  // 1e-10 for Adagrad, and else 1e-8.
  std::optional<double> initial_accumulator;  // 0.1 for FTRL, and else 0.
  std::optional<double> beta1;                // Adam's: 0.9.
  std::optional<double> beta2;                // Adam's: 0.999.
  std::optional<double> l1;                   // FTRL's: 0.
  std::optional<double> l2;                   // FTRL's: 0.
};

}  // namespace plait
