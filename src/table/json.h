// JSON, in which clients and workers talk about shared state, and manifests are written.
#pragma once

#include <nlohmann/json.hpp>

#include "base/wording.h"

namespace plait::table {

using Json = nlohmann::json;

// It throws, also for a nesting that is too deep to copy or print.
inline Json ParseJson(std::string_view text) {
  return Json::parse(text, [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > 16) throw std::invalid_argument("it is nested too deeply");
    return true;
  });
}

// Runs `read`, and turns what it throws about a missing or wrong field into an error.
template <typename Read>
auto ReadingJson(std::string_view what, const Read& read) -> decltype(read()) {
  try {
    return read();
  } catch (const Json::exception& error) {
    return Invalid("{}: {}", what, error.what());
  } catch (const std::logic_error& error) {
    return Invalid("{}: {}", what, error.what());
  }
}

}  // namespace plait::table
