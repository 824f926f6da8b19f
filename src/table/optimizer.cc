#include "table/optimizer.h"

#include <algorithm>
#include <cmath>

#include "base/hash.h"

namespace plait::table {

std::vector<Section> SectionsOf(const Config& config) {
  const auto width = static_cast<std::size_t>(config.width);
  switch (config.optimizer) {
    case Optimizer::kAdagrad:
      return {{"values", width}, {"accumulator", width}};
    case Optimizer::kRowwiseAdagrad:
      return {{"values", width}, {"accumulator", 1}};
    case Optimizer::kAdam:
      return {{"values", width}, {"exp_avg", width}, {"exp_avg_sq", width}};
    case Optimizer::kFtrl:
      return {{"values", width}, {"accumulator", width}, {"linear", width}};
    default:
      return {{"values", width}};
  }
}

std::size_t FloatsOfRow(const Config& config) {
  std::size_t floats = 0;
  for (const Section& section : SectionsOf(config)) floats += section.floats;
  return floats;
}

// Restored tables make their missing rows with this too, so it must never change.
void InitValues(const Config& config, std::int64_t id, float* values) {
  const Hash of_row = Hash().Add(config.seed).Add(id);
  const auto unit = static_cast<float>(config.init_scale / (1 << 23));
  std::uint64_t bits = 0;
  for (std::int64_t i = 0; i < config.width; ++i) {
    bits = i % 2 == 0 ? Hash(of_row).Add(i).value() : bits >> 32;
    values[i] = unit * static_cast<float>(static_cast<std::int32_t>(bits) >> 8);
  }
}

void InitRow(const Config& config, std::int64_t id, float* row) {
  InitValues(config, id, row);
  const std::int64_t width = config.width;
  if (config.optimizer == Optimizer::kSgd) return;
  std::fill_n(row + width, config.optimizer == Optimizer::kRowwiseAdagrad ? 1 : width,
              static_cast<float>(config.initial_accumulator));
  if (config.optimizer == Optimizer::kAdam || config.optimizer == Optimizer::kFtrl)
    std::fill_n(row + 2 * width, width, 0.0F);
}

OptimizerStep::OptimizerStep(const Config& config, std::uint64_t step)
    : config_(config), rate_(static_cast<float>(config.lr)) {
  if (config.optimizer != Optimizer::kAdam) return;
  const auto count = static_cast<double>(step);
  rate_ = static_cast<float>(config.lr * std::sqrt(1 - std::pow(config.beta2, count)) /
                             (1 - std::pow(config.beta1, count)));
}

void OptimizerStep::Apply(float* __restrict row, const float* __restrict gradient) const {
  const std::int64_t width = config_.width;
  const float rate = rate_;
  const auto eps = static_cast<float>(config_.eps);
  float* const first = row + width;
  switch (config_.optimizer) {
    case Optimizer::kSgd:
      for (std::int64_t i = 0; i < width; ++i) row[i] -= rate * gradient[i];
      return;
    case Optimizer::kAdagrad:
      for (std::int64_t i = 0; i < width; ++i) {
        first[i] += gradient[i] * gradient[i];
        row[i] -= rate * (gradient[i] / (std::sqrt(first[i]) + eps));
      }
      return;
    case Optimizer::kRowwiseAdagrad: {
      float squares = 0;
      for (std::int64_t i = 0; i < width; ++i) squares += gradient[i] * gradient[i];
      *first += squares / static_cast<float>(width);
      const float scaled = rate / (std::sqrt(*first) + eps);
      for (std::int64_t i = 0; i < width; ++i) row[i] -= scaled * gradient[i];
      return;
    }
    case Optimizer::kAdam: {
      float* const second = first + width;
      const auto share1 = static_cast<float>(1 - config_.beta1);
      const auto share2 = static_cast<float>(1 - config_.beta2);
      for (std::int64_t i = 0; i < width; ++i) {
        first[i] += (gradient[i] - first[i]) * share1;
        second[i] += (gradient[i] * gradient[i] - second[i]) * share2;
        row[i] -= rate * (first[i] / (std::sqrt(second[i]) + eps));
      }
      return;
    }
    case Optimizer::kFtrl: {
      // FTRL-Proximal (McMahan and others, 2013). It divides by the rate, so at 0 it stands still.
      if (rate == 0) return;
      float* const linear = first + width;
      const auto l1 = static_cast<float>(config_.l1);
      const auto l2 = static_cast<float>(config_.l2);
      for (std::int64_t i = 0; i < width; ++i) {
        const float before = std::sqrt(first[i]);
        first[i] += gradient[i] * gradient[i];
        const float after = std::sqrt(first[i]);
        linear[i] += gradient[i] - (after - before) / rate * row[i];
        const float pull = std::clamp(linear[i], -l1, l1) - linear[i];
        row[i] = pull == 0 ? 0 : pull / (after / rate + 2 * l2);
      }
    }
  }
}

}  // namespace plait::table
