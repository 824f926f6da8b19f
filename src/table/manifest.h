// The file that makes a folder a checkpoint. docs/wire.md has the format.
#pragma once

#include "table/json.h"

namespace plait::table {

inline constexpr const char* kManifestFile = "manifest.json";

// Adds the format's name, its version and the checksum.
std::string EncodeManifest(Json manifest);
// Refuses one that is damaged or newer. `path` is for the message.
Result<Json> DecodeManifest(std::string_view text, std::string_view path);

}  // namespace plait::table
