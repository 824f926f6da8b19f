// One worker's part in restoring a checkpoint. Nothing changes until all has been read and checked.
#pragma once

#include "table/catalog.h"
#include "table/shard_file.h"

namespace plait::table {

class Loader {
 public:
  Loader(Catalog& catalog, std::filesystem::path folder, std::int64_t identity)
      : catalog_(catalog), folder_(std::move(folder)), identity_{identity, identity, true} {}

  // Each entry has the "name", "spec" and "shard" of what to make, and as "saved" what the manifest
  // says of that name.
  Status Load(const Json& entries, Progress& progress);
  // Puts what was loaded in the place of what is there.
  void Swap();

 private:
  struct LoadedShard {
    std::string name;
    Partition* partition;
    std::shared_ptr<Shard> shard;
  };
  struct LoadedVariable {
    std::string name;
    Json spec;
    Value value;
  };

  Status LoadShard(const Json& entry, Partition& partition, Progress& progress);
  Status LoadVariable(const Json& entry, Progress& progress);

  Catalog& catalog_;
  const std::filesystem::path folder_;
  const Identity identity_;
  std::vector<LoadedShard> shards_;
  std::vector<LoadedVariable> variables_;
};

}  // namespace plait::table
