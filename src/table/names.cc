#include "table/names.h"

#include "table/json.h"

namespace plait::table {

Status CheckName(std::string_view what, std::string_view name) {
  constexpr std::size_t kLongest = 255;
  if (name.empty() || name.size() > kLongest)
    return Invalid("the name of {} has {} bytes, but may have 1 to {}", what, name.size(),
                   kLongest);
  if (std::ranges::any_of(name, [](unsigned char byte) { return byte < ' ' || byte == 127; }))
    return Invalid("the name of {} must not have control characters", what);
  return ReadingJson(fmt::format("the name of {} is not UTF-8", what), [&] {
    static_cast<void>(Json(name).dump());
    return Status();
  });
}

Status CheckFileName(std::string_view what, std::string_view name) {
  PLAIT_RETURN_IF_ERROR(CheckName(what, name));
  if (name != "." && name != ".." && name.find('/') == std::string_view::npos) return {};
  return Invalid("the name of {} must not be a path, but is \"{}\"", what, name);
}

}  // namespace plait::table
