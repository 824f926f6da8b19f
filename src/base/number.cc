#include "base/number.h"

#include <cmath>
#include <map>

namespace plait {
namespace {

// The number, and the unit in lower case.
std::optional<std::pair<double, std::string>> ParseQuantity(std::string_view text) {
  text = Trim(text);
  double number = 0;
  const auto [unit, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || std::isnan(number) || number < 0) return std::nullopt;
  return std::pair(number, Lower(Trim({unit, text.end()})));
}

}  // namespace

std::optional<double> ParseSeconds(std::string_view text) {
  static const std::map<std::string_view, double> kUnits = {
      {"", 1},        {"us", 1e-6}, {"ms", 1e-3},  {"s", 1},       {"sec", 1},
      {"second", 1},  {"m", 60},    {"min", 60},   {"minute", 60}, {"h", 3600},
      {"hour", 3600}, {"d", 86400}, {"day", 86400}};
  auto quantity = ParseQuantity(text);
  if (!quantity) return std::nullopt;
  auto& [number, name] = *quantity;
  if (name.size() > 3 && name.back() == 's') name.pop_back();
  const auto unit = kUnits.find(name);
  return unit == kUnits.end() ? std::nullopt : std::optional(number * unit->second);
}

std::optional<std::uint64_t> ParseBytes(std::string_view text) {
  if (const auto whole = ParseNumber<std::uint64_t>(text, 0, INT64_MAX)) return whole;
  const auto quantity = ParseQuantity(text);
  if (!quantity) return std::nullopt;
  std::string_view unit = quantity->second;
  const std::size_t power = unit.empty() ? 0 : std::string_view("kmgtpe").find(unit[0]) + 1;
  if (power > 0) unit.remove_prefix(unit.substr(1).starts_with('i') ? 2 : 1);
  const double bytes = std::ldexp(quantity->first, static_cast<int>(10 * power));
  // A fraction of a byte is a unit that was forgotten.
  const bool whole = power > 0 || bytes == std::floor(bytes);
  if ((!unit.empty() && unit != "b") || !whole || bytes >= 0x1p63) return std::nullopt;
  return static_cast<std::uint64_t>(std::ceil(bytes));
}

}  // namespace plait
