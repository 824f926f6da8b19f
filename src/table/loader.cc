#include "table/loader.h"

#include "base/try.h"
#include "table/names.h"

namespace plait::table {
namespace {

// The saved shards that may have rows of the entry's.
std::vector<const Json*> SourcesOf(const Json& entry) {
  const Json& saved = entry.at("saved").at("shards");
  std::vector<const Json*> sources;
  for (std::size_t i = 0; i < saved.size(); ++i) {
    if (Overlap(i, saved.size(), entry.at("shard"), entry.at("spec").at("devices").size()))
      sources.push_back(&saved.at(i));
  }
  return sources;
}

}  // namespace

Status Loader::Load(const Json& entries, Progress& progress) {
  for (const Json& entry : entries) {
    if (entry.at("spec").at("kind") != "table") continue;
    PLAIT_TRY(const Config saved, Config::From(entry.at("saved").at("options")));
    for (const Json* source : SourcesOf(entry)) {
      for (const Json& file : source->at("files")) progress.total += BytesOfShardFile(saved, file);
    }
  }
  for (const Json& entry : entries) {
    const std::string name = entry.at("name");
    PLAIT_RETURN_IF_ERROR(CheckName("shared state", name));
    const Json& spec = entry.at("spec");
    const std::string device = spec.at("devices").at(entry.at("shard").get<std::size_t>());
    PLAIT_TRY(Partition * partition, catalog_.PartitionOn(device));
    const Status status = spec.at("kind") == "table" ? LoadShard(entry, *partition, progress)
                                                     : LoadVariable(entry, progress);
    if (status.code() == Code::kResourceExhausted) {
      return status.WithContext(
          fmt::format("there is no room for \"{}\" beside all that the worker holds", name));
    }
    PLAIT_RETURN_IF_ERROR(status);
  }
  return {};
}

Status Loader::LoadShard(const Json& entry, Partition& partition, Progress& progress) {
  PLAIT_TRY(const Config saved, Config::From(entry.at("saved").at("options")));
  PLAIT_TRY(const Config config, Config::From(entry.at("spec").at("options")));
  if (config.width != saved.width || config.optimizer != saved.optimizer)
    return Invalid("the saved rows have another form");
  const auto shard =
      std::make_shared<Shard>(entry.at("spec"), config, entry.at("shard"), catalog_.ledger());
  shard->identity = identity_;
  const Json& all = entry.at("saved").at("shards");
  std::uint64_t rows = 0;
  for (const Json& source : all) {
    shard->step = std::max(shard->step, source.at("step").get<std::uint64_t>());
    rows += source.at("files").at(0).at("rows").get<std::uint64_t>();
  }
  shard->rows.Reserve(rows / shard->shards);
  for (const Json* source : SourcesOf(entry)) {
    for (const Json& file : source->at("files")) {
      PLAIT_RETURN_IF_ERROR(
          ReadShardFile(folder_, file, saved, source->at("step"), *shard, progress));
    }
  }
  if (all.size() == shard->shards && all[shard->index]["step"] == shard->step &&
      config.admit_after == saved.admit_after && config.forget_after == saved.forget_after) {
    shard->saved_as = folder_.filename();
    shard->saved_files = all[shard->index]["files"];
    shard->rows.ForgetChanges();
    shard->sightings.ForgetChanges();
  }
  shards_.push_back({entry.at("name"), &partition, shard});
  return {};
}

Status Loader::LoadVariable(const Json& entry, Progress& progress) {
  const Json& spec = entry.at("spec");
  PLAIT_TRY(const DType dtype, ParseDType(spec.at("dtype").get<std::string>()));
  PLAIT_TRY(const Value value,
            Value::Allocate(catalog_.ledger(), dtype, Dims(spec.at("shape").get<Ints>())));
  progress.total += value->bytes();
  PLAIT_RETURN_IF_ERROR(ReadVariableFile(folder_, entry.at("saved").at("file"), *value, progress));
  variables_.push_back({entry.at("name"), spec, value});
  return {};
}

void Loader::Swap() {
  for (LoadedShard& loaded : shards_)
    loaded.shard = loaded.partition->Replace(loaded.name, std::move(loaded.shard));
  for (LoadedVariable& loaded : variables_)
    catalog_.RestoreVariable(loaded.name, loaded.spec, std::move(loaded.value), identity_);
  shards_.clear();
  variables_.clear();
}

}  // namespace plait::table
