#include "collective/algorithms/plan.h"

#include <fmt/format.h>

namespace plait {
namespace {

std::string Print(const Step& step) {
  std::string text = step.credit ? " credit" : "";
  for (const char* before = " "; const int source : step.sources) {
    text += std::exchange(before, "+");
    text += source >= 0 ? std::to_string(source) : source == kOwnInput ? "in" : "out";
  }
  if (step.sources.empty() && !step.credit) text += " in";
  if (step.final_op) text += " final";
  if (step.rounds) text += " rounded";
  if (step.compresses) text += " compressed";
  if (!step.targets.empty()) text += fmt::format(" -> {}", fmt::join(step.targets, ","));
  return text + ';';
}

}  // namespace

std::string Plan::ToString() const {
  std::string text = fmt::format("{}{}", Name(algorithm), widening ? ", widened" : "");
  for (const Lanes* some : {&inline_lanes, &lanes}) {
    for (const Lane& lane : *some) {
      const int part = std::max(lane.input_part, lane.output_part);
      text += fmt::format("\n{}[{}, {}){}:", part > 0 ? fmt::format("part {} ", part) : "", lane.at,
                          lane.at + lane.count, some == &inline_lanes ? ", inline" : "");
      for (const Step& step : lane.steps) text += Print(step);
    }
  }
  return text;
}

}  // namespace plait
