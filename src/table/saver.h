// One worker's part in saving a checkpoint.
//
// Its files have names that no other save has, and count only once the manifest names them. So
// whatever stops a save, an earlier checkpoint stays whole, even one of the same name.
#pragma once

#include "table/catalog.h"
#include "table/shard_file.h"

namespace plait::table {

// Its methods are called in their order here, one at a time.
class Saver {
 public:
  // `worker` tells its files from those of the other workers.
  Saver(Catalog& catalog, std::filesystem::path folder, std::uint64_t id, std::uint64_t worker);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  ~Saver();

  // For an `incremental` one, links the files that each shard was last saved in.
  Status Prepare(const std::vector<std::string>& names, bool incremental);
  void Freeze(Progress& progress);
  // Gives an entry for each shard and variable: its "name", "spec", "shard", "step" and "files".
  Result<Json> Write(Progress& progress);
  Status Commit(std::string_view manifest);
  // Once every worker has committed: removes the files of earlier saves under this name.
  void Keep();
  // Unless a worker may have committed.
  void Discard();

 private:
  struct Saved {
    Partition* partition;
    std::shared_ptr<Shard> shard;
    Json entry;
  };

  std::string NextFile();
  Json Link(const std::string& from, Json files);
  void RemoveFiles(const std::function<bool(const std::string&)>& which) const;

  Catalog& catalog_;
  const std::filesystem::path folder_;
  const std::string id_;
  const std::string prefix_;
  std::size_t files_ = 0;
  std::vector<Saved> shards_;
  std::vector<std::pair<std::shared_ptr<const NamedCell>, Json>> variables_;
  std::vector<Value> values_;  // By variable.
  bool written_ = false;
  bool kept_ = false;
};

}  // namespace plait::table
