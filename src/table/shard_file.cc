#include "table/shard_file.h"

#include "base/try.h"
#include "table/names.h"
#include "table/tensor_file.h"

namespace plait::table {
namespace {

// Small enough to stay in a core's cache between the steps that it goes through.
constexpr std::size_t kBlockWords = 128 << 10;

// The columns that the records of one Rows are cut into, in their order in a record.
struct RecordLayout {
  struct Run {
    std::size_t column;
    std::size_t words;
  };

  std::size_t words() const {
    std::size_t sum = 0;
    for (const Run& run : runs) sum += run.words;
    return sum;
  }
  std::size_t records_of_block() const { return std::max<std::size_t>(kBlockWords / words(), 1); }

  std::int64_t records = 0;
  std::vector<Run> runs;
};

struct FileLayout {
  // The ids come first, so that every tensor is aligned.
  FileLayout(const Config& config, const Json& file)
      : rows{file.at("rows").get<std::int64_t>()},
        sightings{file.at("sightings").get<std::int64_t>()} {
    const bool counts = config.admit_after > 1;
    Add(rows, "ids", DType::kInt64);
    if (counts) Add(sightings, "sighted_ids", DType::kInt64);
    if (config.forget_after > 0) Add(rows, "ages", DType::kUInt32);
    for (const auto [name, floats] : SectionsOf(config)) Add(rows, name, DType::kFloat32, floats);
    if (counts && config.forget_after > 0) Add(sightings, "sighted_ages", DType::kUInt32);
    if (counts) Add(sightings, "sightings", DType::kUInt32);
  }

  void Add(RecordLayout& to, const char* name, DType dtype, std::size_t width = 0) {
    Dims shape = {to.records};
    if (width > 0) shape.push_back(static_cast<std::int64_t>(width));
    to.runs.push_back({columns.size(), std::max<std::size_t>(width, 1) * SizeOf(dtype) / 4});
    columns.push_back({name, dtype, shape});
  }

  RecordLayout rows;
  RecordLayout sightings;
  std::vector<TensorFile::Column> columns;
};

Result<std::filesystem::path> PathOf(const std::filesystem::path& folder, const Json& file) {
  const std::string name = file.at("name");
  PLAIT_RETURN_IF_ERROR(CheckFileName("a file", name));
  return folder / name;
}

Status WriteRecords(TensorFile& out, const RecordLayout& layout, Rows& rows, Mutex& mutex,
                    Progress& progress) {
  if (layout.records == 0) return {};
  const std::size_t stride = layout.words();
  std::vector<float> records(layout.records_of_block() * stride);
  std::vector<float> column(records.size());
  while (true) {
    MutexLock lock(mutex);
    PLAIT_TRY(const std::size_t count, rows.Drain(records));
    lock.unlock();
    if (count == 0) return {};
    for (std::size_t at = 0; const auto [number, words] : layout.runs) {
      for (std::size_t i = 0; i < count; ++i)
        std::memcpy(&column[i * words], &records[i * stride + at], 4 * words);
      PLAIT_RETURN_IF_ERROR(
          out.Write(number, std::as_bytes(std::span(column).first(count * words))));
      at += words;
    }
    PLAIT_RETURN_IF_ERROR(progress.Advance(4 * count * stride));
  }
}

// One block of a file's records, by column.
class RecordReader {
 public:
  RecordReader(TensorFile& in, const RecordLayout& layout, bool has_ages)
      : in_(in),
        layout_(layout),
        left_(layout.runs.empty() ? 0 : layout.records),
        has_ages_(has_ages),
        columns_(layout.runs.size()) {}

  // Gives the number of records, which is 0 at the end.
  Result<std::size_t> Next(Progress& progress) {
    if (left_ == 0) return std::size_t{0};
    const std::size_t count = std::min(left_, layout_.records_of_block());
    left_ -= count;
    for (std::size_t run = 0; run < columns_.size(); ++run) {
      columns_[run].resize(count * layout_.runs[run].words);
      PLAIT_RETURN_IF_ERROR(
          in_.Read(layout_.runs[run].column, std::as_writable_bytes(std::span(columns_[run]))));
    }
    PLAIT_RETURN_IF_ERROR(progress.Advance(4 * count * layout_.words()));
    return count;
  }

  std::int64_t Id(std::size_t i) const {
    std::int64_t id = 0;
    std::memcpy(&id, &columns_[0][2 * i], sizeof id);
    return id;
  }
  std::uint32_t Age(std::size_t i) const { return columns_[1][i]; }
  void Copy(std::size_t i, float* to) const {
    for (std::size_t run = has_ages_ ? 2 : 1; run < columns_.size(); ++run) {
      const std::size_t words = layout_.runs[run].words;
      std::memcpy(to, &columns_[run][i * words], 4 * words);
      to += words;
    }
  }

 private:
  TensorFile& in_;
  const RecordLayout& layout_;
  std::size_t left_;
  const bool has_ages_;
  std::vector<std::vector<std::uint32_t>> columns_;
};

// `since` is how many updates the checkpoint is ahead of the file.
Status ReadRecords(RecordReader reader, const Config& saved, std::uint64_t since, Shard& shard,
                   Rows& rows, Progress& progress) {
  constexpr std::size_t kAhead = 16;
  const auto ended = [](const Config& config, std::uint64_t age) {
    return config.forget_after > 0 && std::cmp_greater_equal(age, config.forget_after);
  };
  const bool wanted = &rows == &shard.rows || shard.config.admit_after > 1;
  while (true) {
    PLAIT_TRY(const std::size_t count, reader.Next(progress));
    if (count == 0) return {};
    for (std::size_t i = 0; wanted && i < count; ++i) {
      if (i + kAhead < count) rows.PrefetchIndex(reader.Id(i + kAhead));
      const std::int64_t id = reader.Id(i);
      const std::uint64_t age = saved.forget_after > 0 ? reader.Age(i) + since : 0;
      if (ShardOf(id, shard.shards) != shard.index || ended(saved, age) || ended(shard.config, age))
        continue;
      Rows::Number row = rows.Find(id);
      if (row == Rows::kNone) {
        PLAIT_TRY(row, rows.Add(id));
      }
      reader.Copy(i, rows.Change(row, age));
      // An earlier file may have counted the id's sightings.
      if (&rows != &shard.rows || shard.sightings.size() == 0) continue;
      if (const Rows::Number tally = shard.sightings.Find(id); tally != Rows::kNone)
        shard.sightings.Erase(tally);
    }
  }
}

template <typename Move>
Status InBlocks(const Tensor& value, Progress& progress, Move move) {
  for (std::span<std::byte> left = value.elements<std::byte>(); !left.empty();) {
    const std::size_t bytes = std::min(left.size(), 4 * kBlockWords);
    PLAIT_RETURN_IF_ERROR(move(left.first(bytes)));
    PLAIT_RETURN_IF_ERROR(progress.Advance(bytes));
    left = left.subspan(bytes);
  }
  return {};
}

}  // namespace

Status Progress::Advance(std::size_t bytes) {
  done.fetch_add(bytes, std::memory_order_relaxed);
  return given_up.load(std::memory_order_relaxed) ? Status(Code::kCancelled, "it was given up")
                                                  : Status();
}

std::uint64_t BytesOfShardFile(const Config& config, const Json& file) {
  const FileLayout layout(config, file);
  return 4 * (layout.rows.records * layout.rows.words() +
              layout.sightings.records * layout.sightings.words());
}

Status WriteShardFile(const std::filesystem::path& folder, Json& file, Shard& shard, Mutex& mutex,
                      Progress& progress) {
  const FileLayout layout(shard.config, file);
  PLAIT_TRY(const std::filesystem::path path, PathOf(folder, file));
  PLAIT_TRY(TensorFile out, TensorFile::Create(path, layout.columns));
  PLAIT_RETURN_IF_ERROR(WriteRecords(out, layout.rows, shard.rows, mutex, progress));
  PLAIT_RETURN_IF_ERROR(WriteRecords(out, layout.sightings, shard.sightings, mutex, progress));
  PLAIT_TRY(file["checksum"], out.Finish());
  return {};
}

Status ReadShardFile(const std::filesystem::path& folder, const Json& file, const Config& config,
                     std::uint64_t step, Shard& shard, Progress& progress) {
  const FileLayout layout(config, file);
  PLAIT_TRY(const std::filesystem::path path, PathOf(folder, file));
  PLAIT_TRY(TensorFile in, TensorFile::Open(path, layout.columns));
  const std::uint64_t since = step - file.at("step").get<std::uint64_t>();
  const bool ages = config.forget_after > 0;
  PLAIT_RETURN_IF_ERROR(
      ReadRecords({in, layout.rows, ages}, config, since, shard, shard.rows, progress));
  PLAIT_RETURN_IF_ERROR(
      ReadRecords({in, layout.sightings, ages}, config, since, shard, shard.sightings, progress));
  return in.Verify(file.at("checksum").get<std::string>());
}

Status WriteVariableFile(const std::filesystem::path& folder, Json& file, const Tensor& value,
                         Progress& progress) {
  PLAIT_TRY(const std::filesystem::path path, PathOf(folder, file));
  PLAIT_TRY(TensorFile out, TensorFile::Create(path, {{"value", value.dtype(), value.shape()}}));
  PLAIT_RETURN_IF_ERROR(InBlocks(value, progress, [&](auto block) { return out.Write(0, block); }));
  PLAIT_TRY(file["checksum"], out.Finish());
  return {};
}

Status ReadVariableFile(const std::filesystem::path& folder, const Json& file, const Tensor& value,
                        Progress& progress) {
  PLAIT_TRY(const std::filesystem::path path, PathOf(folder, file));
  PLAIT_TRY(TensorFile in, TensorFile::Open(path, {{"value", value.dtype(), value.shape()}}));
  PLAIT_RETURN_IF_ERROR(InBlocks(value, progress, [&](auto block) { return in.Read(0, block); }));
  return in.Verify(file.at("checksum").get<std::string>());
}

}  // namespace plait::table
