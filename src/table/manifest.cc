#include "table/manifest.h"

#include "table/tensor_file.h"

namespace plait::table {
namespace {

constexpr const char* kFormat = "plait checkpoint";
constexpr int kFormatVersion = 1;

}  // namespace

std::string EncodeManifest(Json manifest) {
  manifest["format"] = kFormat;
  manifest["version"] = kFormatVersion;
  const std::string checksum = ChecksumOf(manifest.dump());
  manifest["checksum"] = checksum;
  return manifest.dump(1) + "\n";
}

Result<Json> DecodeManifest(std::string_view text, std::string_view path) {
  return ReadingJson(fmt::format("{} is damaged", path), [&]() -> Result<Json> {
    Json manifest = ParseJson(text);
    if (manifest.at("format") != kFormat) return Invalid("{} is not of a checkpoint", path);
    if (manifest.at("version").get<std::int64_t>() > kFormatVersion) {
      return Invalid("{} has the version {}, and this Plait reads up to {}: upgrade it", path,
                     manifest["version"].dump(), kFormatVersion);
    }
    const std::string checksum = manifest.at("checksum");
    manifest.erase("checksum");
    if (ChecksumOf(manifest.dump()) != checksum)
      return Invalid("{} is damaged: its checksum is wrong", path);
    return manifest;
  });
}

}  // namespace plait::table
