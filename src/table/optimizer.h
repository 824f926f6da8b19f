// The arithmetic on one row. A row is its values, and then the optimiser's state.
#pragma once

#include <vector>

#include "table/config.h"

namespace plait::table {

// A run of a row's floats, under its name in a checkpoint.
struct Section {
  const char* name;
  std::size_t floats;
};

std::vector<Section> SectionsOf(const Config& config);
std::size_t FloatsOfRow(const Config& config);

void InitValues(const Config& config, std::int64_t id, float* values);
void InitRow(const Config& config, std::int64_t id, float* row);

// One update of a table. `step` counts them from 1.
class OptimizerStep {
 public:
  OptimizerStep(const Config& config, std::uint64_t step);
  void Apply(float* row, const float* gradient) const;

 private:
  const Config& config_;
  float rate_;
};

}  // namespace plait::table
