#include "table/saver.h"

#include <unistd.h>

#include "base/try.h"
#include "table/manifest.h"
#include "table/tensor_file.h"

namespace plait::table {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kIdDigits = 16;

bool IsFileOfASave(const std::string& name) {
  return name.find_first_not_of("0123456789abcdef") == kIdDigits && name[kIdDigits] == '-' &&
         (name.ends_with(".safetensors") || name.ends_with(".part"));
}

// Otherwise a restore would read far more than the table has.
bool WorthExtending(const Json& files, std::size_t rows) {
  constexpr std::size_t kMostFiles = 64;
  std::uint64_t saved = 0;
  for (const Json& file : files) saved += file["rows"].get<std::uint64_t>();
  return files.size() < kMostFiles && saved <= 3 * rows;
}

}  // namespace

Saver::Saver(Catalog& catalog, fs::path folder, std::uint64_t id, std::uint64_t worker)
    : catalog_(catalog),
      folder_(std::move(folder)),
      id_(fmt::format("{:016x}", id)),
      prefix_(fmt::format("{}-{}-", id_, worker)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): each entry is an object of its own making.
Saver::~Saver() {
  if (!written_) Discard();
  for (const Saved& saved : shards_) {
    const MutexLock lock(saved.partition->mutex);
    saved.shard->rows.Thaw(kept_);
    saved.shard->sightings.Thaw(kept_);
    if (!kept_) continue;
    saved.shard->saved_as = folder_.filename();
    saved.shard->saved_files = saved.entry["files"];
  }
}

std::string Saver::NextFile() { return fmt::format("{}{}.safetensors", prefix_, files_++); }

// With hard links each checkpoint is whole by itself. Without all of them, the shard is saved anew.
Json Saver::Link(const std::string& from, Json files) {
  for (Json& file : files) {
    const fs::path source = folder_.parent_path() / from / file["name"].get<std::string>();
    const std::string name = NextFile();
    file["name"] = name;
    std::error_code error;
    fs::create_hard_link(source, folder_ / name, error);
    if (error) return Json::array();
  }
  return files;
}

Status Saver::Prepare(const std::vector<std::string>& names, bool incremental) {
  if (std::error_code error; fs::create_directories(folder_, error), error) {
    errno = error.value();
    return SystemError("cannot make " + folder_.string());
  }
  for (const std::string& name : names) {
    if (auto cell = catalog_.FindVariable(name)) {
      Json entry = {{"name", name}, {"spec", cell->spec}, {"shard", 0}, {"step", 0}};
      variables_.emplace_back(std::move(cell), std::move(entry));
    }
    for (Partition& partition : catalog_.partitions()) {
      MutexLock lock(partition.mutex);
      const auto found = partition.shards.find(name);
      if (found == partition.shards.end()) continue;
      const std::shared_ptr<Shard> shard = found->second;
      const bool extends = incremental && WorthExtending(shard->saved_files, shard->rows.size());
      lock.unlock();
      const Json files = extends ? Link(shard->saved_as, shard->saved_files) : Json::array();
      shards_.push_back(
          {&partition,
           shard,
           {{"name", name}, {"spec", shard->spec}, {"shard", shard->index}, {"files", files}}});
    }
  }
  return {};
}

void Saver::Freeze(Progress& progress) {
  for (auto& [partition, shard, entry] : shards_) {
    const MutexLock lock(partition->mutex);
    const bool only_changed = !entry["files"].empty();
    const Json file = {{"name", NextFile()},
                       {"step", shard->step},
                       {"rows", shard->rows.Freeze(only_changed)},
                       {"sightings", shard->sightings.Freeze(only_changed)}};
    entry["spec"]["options"] = shard->config.ToJson();
    entry["step"] = shard->step;
    entry["files"].push_back(file);
    progress.total += BytesOfShardFile(shard->config, file);
  }
  for (auto& [cell, entry] : variables_) {
    entry["files"].push_back({{"name", NextFile()}});
    progress.total += values_.emplace_back(cell->variable.variable()->Read())->bytes();
  }
}

Result<Json> Saver::Write(Progress& progress) {
  Json entries = Json::array();
  for (std::size_t i = 0; auto& [cell, entry] : variables_) {
    const Value value = std::move(values_[i++]);
    PLAIT_RETURN_IF_ERROR(WriteVariableFile(folder_, entry["files"].back(), *value, progress));
    entries.push_back(entry);
  }
  for (auto& [partition, shard, entry] : shards_) {
    PLAIT_RETURN_IF_ERROR(
        WriteShardFile(folder_, entry["files"].back(), *shard, partition->mutex, progress));
    entries.push_back(entry);
  }
  PLAIT_RETURN_IF_ERROR(SyncFolder(folder_));
  PLAIT_RETURN_IF_ERROR(SyncFolder(folder_.parent_path()));
  written_ = true;
  return entries;
}

Status Saver::Commit(std::string_view manifest) {
  return ReplaceFile(folder_ / kManifestFile, folder_ / (prefix_ + "manifest.part"), manifest);
}

void Saver::RemoveFiles(const std::function<bool(const std::string&)>& which) const {
  std::error_code error;
  for (fs::directory_iterator file(folder_, error); !error && file != fs::directory_iterator();
       file.increment(error)) {
    const std::string name = file->path().filename();
    if (std::error_code gone; IsFileOfASave(name) && which(name)) fs::remove(file->path(), gone);
  }
}

void Saver::Keep() {
  kept_ = written_;
  if (kept_) RemoveFiles([&](const std::string& name) { return !name.starts_with(id_); });
}

void Saver::Discard() {
  RemoveFiles([&](const std::string& name) { return name.starts_with(prefix_); });
  rmdir(folder_.c_str());  // It stays unless it is empty.
}

}  // namespace plait::table
