// Shards and variables in the files of a checkpoint. docs/wire.md has the format.
#pragma once

#include <atomic>
#include <filesystem>

#include "base/mutex.h"
#include "table/shard.h"

namespace plait::table {

// Of a save or a restore on one worker. None of it publishes anything.
struct Progress {
  // Counts so many bytes as done, and fails if the work is no longer wanted.
  Status Advance(std::size_t bytes);

  std::atomic<std::uint64_t> done{0};
  std::atomic<std::uint64_t> total{0};
  std::atomic<bool> given_up{false};
};

// A file's entry in the manifest has its "name", "checksum", "rows", "sightings" and "step".
std::uint64_t BytesOfShardFile(const Config& config, const Json& file);

// Writes the snapshot that `file` describes, and adds the checksum. `mutex` guards the shard.
Status WriteShardFile(const std::filesystem::path& folder, Json& file, Shard& shard, Mutex& mutex,
                      Progress& progress);
// Adds the rows that belong to `shard`. The file was saved with `config`, and `step` is that of the
// checkpoint.
Status ReadShardFile(const std::filesystem::path& folder, const Json& file, const Config& config,
                     std::uint64_t step, Shard& shard, Progress& progress);

Status WriteVariableFile(const std::filesystem::path& folder, Json& file, const Tensor& value,
                         Progress& progress);
Status ReadVariableFile(const std::filesystem::path& folder, const Json& file, const Tensor& value,
                        Progress& progress);

}  // namespace plait::table
