#include "tensor/device_name.h"

#include <algorithm>
#include <cctype>

#include "base/number.h"
#include "base/wording.h"

namespace plait {
namespace {

bool ReadNumber(std::string_view text, int& number) {
  number = ParseNumber(text, 0).value_or(-1);
  return number >= 0;
}

// A job's name is the user's own, and keeps its letter case.
bool ReadPart(std::string_view given, DeviceName& name) {
  const std::string lower = Lower(given);
  std::string_view part = lower;
  if (part.starts_with("job:")) {
    return name.job.empty() && IsJobName(name.job = Trim(given.substr(4)));
  }
  if (part.starts_with("task:")) return name.task < 0 && ReadNumber(part.substr(5), name.task);
  if (part == "replica:0") return true;
  const bool spelled_out = part.starts_with("device:");
  if (spelled_out) part = Trim(part.substr(7));
  const std::size_t colon = part.find(':');
  if (!name.type.empty() || !IsJobName(part.substr(0, colon))) return false;
  name.type = part.substr(0, colon);
  for (char& letter : name.type) letter = static_cast<char>(std::toupper(letter));
  if (!spelled_out && name.type != "CPU" && name.type != "GPU") return false;
  return colon == std::string_view::npos || ReadNumber(part.substr(colon + 1), name.index);
}

}  // namespace

bool IsJobName(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
  });
}

Result<DeviceName> DeviceName::Parse(std::string_view text) {
  DeviceName name;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view part = rest.substr(0, rest.find('/'));
    rest.remove_prefix(std::min(rest.size(), part.size() + 1));
    if (!Trim(part).empty() && !ReadPart(Trim(part), name)) {
      return Invalid(
          "\"{}\" is not a device name, because of \"{}\". A name reads "
          "\"/job:worker/task:0/device:CPU:0\", and any part may be left out",
          text, part);
    }
  }
  return name;
}

bool DeviceName::Matches(const DeviceName& full) const {
  return (task < 0 || task == full.task) && (index < 0 || index == full.index) &&
         (job.empty() || job == full.job) && (type.empty() || type == full.type);
}

DeviceName DeviceName::Within(const DeviceName& outer) const {
  return {job.empty() ? outer.job : job, task < 0 ? outer.task : task,
          type.empty() ? outer.type : type, index < 0 ? outer.index : index};
}

std::optional<DeviceName> DeviceName::And(const DeviceName& other) const {
  DeviceName both = Within(other);
  return other.Matches(both) ? std::optional(std::move(both)) : std::nullopt;
}

std::string DeviceName::ToString() const {
  std::string text;
  if (!job.empty()) text += "/job:" + job;
  if (task >= 0) text += fmt::format("/task:{}", task);
  if (!type.empty()) text += "/device:" + type;
  if (index >= 0) text += fmt::format(":{}", index);
  return text;
}

}  // namespace plait
