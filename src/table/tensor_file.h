// A safetensors file whose tensors are written or read side by side, each from start to end.
#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "base/fd.h"
#include "plait/tensor.h"

namespace plait::table {

class TensorFile {
 public:
  struct Column {
    std::string name;
    DType dtype;
    Dims shape;
  };

  static Result<TensorFile> Create(const std::filesystem::path& path, std::vector<Column> columns);
  // Refuses a file that has other tensors, or another length.
  static Result<TensorFile> Open(const std::filesystem::path& path, std::vector<Column> columns);
  TensorFile(TensorFile&&) noexcept;
  ~TensorFile();

  Status Write(std::size_t column, std::span<const std::byte> bytes);
  Status Read(std::size_t column, std::span<std::byte> bytes);

  // Once all has been written: waits for the disk, and gives the checksum.
  Result<std::string> Finish();
  // Once all has been read.
  Status Verify(std::string_view checksum) const;

 private:
  struct Cursor;

  TensorFile(std::filesystem::path path, std::vector<Column> columns);
  std::string Checksum() const;
  Status Damaged(std::string_view how) const;

  const std::filesystem::path path_;
  std::string header_;
  std::uint64_t bytes_ = 0;
  std::vector<Cursor> cursors_;
  Fd fd_;
};

// XXH3, in hexadecimal.
std::string ChecksumOf(std::string_view bytes);
// Makes the names in a folder last through a loss of power.
Status SyncFolder(const std::filesystem::path& folder);
// Gives `path` these contents or leaves it as it was, by way of the file `unfinished`.
Status ReplaceFile(const std::filesystem::path& path, const std::filesystem::path& unfinished,
                   std::string_view contents);

}  // namespace plait::table
