#include "collective/plan.h"

#include <fmt/format.h>

namespace plait {

std::string Plan::ToString() const {
  std::string text = fmt::format("{}{}{}", Name(algorithm), ride == Ride::kNone ? "" : ", riding",
                                 widened ? ", widened" : "");
  for (const Lane& lane : lanes) {
    text += fmt::format("\n[{}, {}):", lane.output_at, lane.output_at + lane.count);
    for (const Step& step : lane.steps) {
      for (const char* before = " "; const int source : step.sources) {
        text += std::exchange(before, "+");
        text += source >= 0 ? std::to_string(source) : source == kOwnInput ? "in" : "out";
      }
      if (step.sources.empty()) text += " in";
      if (step.final_op) text += " final";
      if (!step.targets.empty()) text += fmt::format(" -> {}", fmt::join(step.targets, ","));
      text += ';';
    }
  }
  return text;
}

}  // namespace plait
