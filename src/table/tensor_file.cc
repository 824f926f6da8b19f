#include "table/tensor_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <array>

#include "base/try.h"
#include "table/json.h"
#include "tensor/shape.h"

namespace plait::table {
namespace {

// In the order of DType. A complex number is stored as two reals.
constexpr std::array<std::string_view, kDTypeCount> kStoredTypes = {
    "U8",  "BOOL", "I8",  "I16",  "I32", "I64", "U8",  "U16",
    "U32", "U64",  "F16", "BF16", "F32", "F64", "F32", "F64"};

Result<Fd> OpenPath(const std::filesystem::path& path, int flags) {
  return Fd::Open("cannot open " + path.string(),
                  [&] { return open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666); });
}

Status WriteAt(const Fd& fd, const std::filesystem::path& path, std::span<const std::byte> bytes,
               std::uint64_t offset) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(fd.get(), bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return SystemError("cannot write " + path.string());
    bytes = bytes.subspan(written);
    offset += written;
  }
  return {};
}

Status ReadAt(const Fd& fd, const std::filesystem::path& path, std::span<std::byte> bytes,
              std::uint64_t offset) {
  while (!bytes.empty()) {
    const ssize_t got = pread(fd.get(), bytes.data(), bytes.size(), offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return SystemError("cannot read " + path.string());
    if (got == 0) return Invalid("{} has been truncated", path.string());
    bytes = bytes.subspan(got);
    offset += got;
  }
  return {};
}

Status SyncFile(const Fd& fd, const std::filesystem::path& path) {
  return fsync(fd.get()) == 0 ? Status() : SystemError("cannot write " + path.string());
}

}  // namespace

struct TensorFile::Cursor {
  XXH3_state_t hash;
  std::uint64_t offset;
};

TensorFile::TensorFile(TensorFile&&) noexcept = default;
TensorFile::~TensorFile() = default;

TensorFile::TensorFile(std::filesystem::path path, std::vector<Column> columns)
    : path_(std::move(path)), cursors_(columns.size()) {
  Json header = Json::object();
  for (std::size_t i = 0; i < columns.size(); ++i) {
    Column& column = columns[i];
    std::uint64_t bytes = SizeOf(column.dtype);
    for (const std::int64_t size : column.shape) bytes *= size;
    if (column.dtype >= DType::kComplex64) column.shape.push_back(2);
    header[column.name] = {{"dtype", kStoredTypes.at(static_cast<std::size_t>(column.dtype))},
                           {"shape", std::vector(column.shape.begin(), column.shape.end())},
                           {"data_offsets", {bytes_, bytes_ + bytes}}};
    cursors_[i].offset = std::exchange(bytes_, bytes_ + bytes);
    XXH3_64bits_reset(&cursors_[i].hash);
  }
  std::string text = header.dump();
  const std::uint64_t length = (text.size() + 7) / 8 * 8;
  text.resize(length, ' ');
  header_ = std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
  for (Cursor& cursor : cursors_) cursor.offset += header_.size();
  bytes_ += header_.size();
}

Result<TensorFile> TensorFile::Create(const std::filesystem::path& path,
                                      std::vector<Column> columns) {
  TensorFile file(path, std::move(columns));
  PLAIT_TRY(file.fd_, OpenPath(path, O_WRONLY | O_CREAT | O_EXCL));
  PLAIT_RETURN_IF_ERROR(WriteAt(file.fd_, path, std::as_bytes(std::span(file.header_)), 0));
  return file;
}

Status TensorFile::Damaged(std::string_view how) const {
  return Invalid("{} is damaged: {}", path_.string(), how);
}

Result<TensorFile> TensorFile::Open(const std::filesystem::path& path,
                                    std::vector<Column> columns) {
  for (const Column& column : columns)
    PLAIT_RETURN_IF_ERROR(CountElements(column.dtype, column.shape).status());
  TensorFile file(path, std::move(columns));
  PLAIT_TRY(file.fd_, OpenPath(path, O_RDONLY));
  struct stat facts = {};
  if (fstat(file.fd_.get(), &facts) != 0) return SystemError("cannot read " + path.string());
  if (std::cmp_not_equal(facts.st_size, file.bytes_))
    return file.Damaged(fmt::format("it has {} bytes, and not {}", facts.st_size, file.bytes_));
  std::string header(file.header_.size(), 0);
  PLAIT_RETURN_IF_ERROR(ReadAt(file.fd_, path, std::as_writable_bytes(std::span(header)), 0));
  if (header != file.header_) return file.Damaged("its header is not what the manifest says");
  return file;
}

Status TensorFile::Write(std::size_t column, std::span<const std::byte> bytes) {
  Cursor& cursor = cursors_[column];
  XXH3_64bits_update(&cursor.hash, bytes.data(), bytes.size());
  PLAIT_RETURN_IF_ERROR(WriteAt(fd_, path_, bytes, cursor.offset));
  // The disk then works while the next rows are gathered, a stretch of whole pages at a time.
  constexpr std::uint64_t kStretch = 8 << 20;
  const std::uint64_t from = cursor.offset / kStretch * kStretch;
  cursor.offset += bytes.size();
  if (const std::uint64_t to = cursor.offset / kStretch * kStretch; to > from)
    sync_file_range(fd_.get(), from, to - from, SYNC_FILE_RANGE_WRITE);
  return {};
}

Status TensorFile::Read(std::size_t column, std::span<std::byte> bytes) {
  Cursor& cursor = cursors_[column];
  PLAIT_RETURN_IF_ERROR(ReadAt(fd_, path_, bytes, cursor.offset));
  XXH3_64bits_update(&cursor.hash, bytes.data(), bytes.size());
  cursor.offset += bytes.size();
  return {};
}

std::string TensorFile::Checksum() const {
  std::string each;
  for (const Cursor& cursor : cursors_)
    each += fmt::format("{:016x}", XXH3_64bits_digest(&cursor.hash));
  return ChecksumOf(each);
}

Result<std::string> TensorFile::Finish() {
  PLAIT_RETURN_IF_ERROR(SyncFile(fd_, path_));
  return Checksum();
}

Status TensorFile::Verify(std::string_view checksum) const {
  return Checksum() == checksum ? Status() : Damaged("its checksum is wrong");
}

std::string ChecksumOf(std::string_view bytes) {
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

Status SyncFolder(const std::filesystem::path& folder) {
  PLAIT_TRY(const Fd fd, OpenPath(folder, O_RDONLY | O_DIRECTORY));
  return SyncFile(fd, folder);
}

Status ReplaceFile(const std::filesystem::path& path, const std::filesystem::path& unfinished,
                   std::string_view contents) {
  PLAIT_TRY(const Fd fd, OpenPath(unfinished, O_WRONLY | O_CREAT | O_EXCL));
  PLAIT_RETURN_IF_ERROR(WriteAt(fd, unfinished, std::as_bytes(std::span(contents)), 0));
  PLAIT_RETURN_IF_ERROR(SyncFile(fd, unfinished));
  if (std::rename(unfinished.c_str(), path.c_str()) != 0)
    return SystemError("cannot write " + path.string());
  return SyncFolder(path.parent_path());
}

}  // namespace plait::table
