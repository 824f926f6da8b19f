#include "tensor/shared_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace plait {

Result<Mapping> Mapping::Create(int fd, std::uint64_t offset, std::size_t bytes, bool writable) {
  void* data = mmap(nullptr, bytes, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd,
                    static_cast<off_t>(offset));
  if (data == MAP_FAILED) return SystemError(fmt::format("cannot map {} shared bytes", bytes));
  Mapping mapping;
  mapping.data_ = static_cast<std::byte*>(data);
  mapping.size_ = bytes;
  return mapping;
}

Mapping::Mapping(Mapping&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

Result<SharedFile> SharedFile::Create(const char* name) {
  Result<Fd> fd = Fd::Open("cannot create shared memory",
                           [&] { return memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (!fd.ok()) return fd.status();
  if (fcntl(fd->get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) {
    return SystemError("cannot seal shared memory");
  }
  return SharedFile(*std::move(fd));
}

std::size_t SharedFile::RoundToPages(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

Result<Mapping> SharedFile::Map(std::uint64_t offset, std::size_t bytes) {
  Result<Mapping> mapping = Mapping::Create(fd(), offset, bytes, true);
  if (mapping.ok() && offset + bytes > size_) {
    if (ftruncate(fd(), static_cast<off_t>(offset + bytes)) != 0) {
      return SystemError(fmt::format("cannot grow shared memory by {} bytes", bytes));
    }
    size_ = offset + bytes;
  }
  return mapping;
}

void SharedFile::Discard(std::uint64_t offset, std::size_t bytes) const {
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

Result<SharedFileView> SharedFileView::Open(Fd fd) {
  const int seals = fcntl(fd.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    return Status(Code::kInternal, "the peer offered shared memory that could shrink");
  }
  return SharedFileView(std::move(fd));
}

Mapping SharedFileView::Writable(std::uint64_t offset, std::size_t bytes) {
  if (At(offset, bytes) == nullptr) return {};
  Result<Mapping> mapping = Mapping::Create(fd_.get(), offset, bytes, true);
  if (mapping.ok()) return *std::move(mapping);
  refusal_ = mapping.status();
  return {};
}

bool SharedFileView::MapWindow(std::uint64_t offset, std::size_t bytes) {
  constexpr std::uint64_t kLargestFile = std::uint64_t{1} << 47;
  struct stat file = {};
  if (fstat(fd_.get(), &file) != 0) return false;
  size_ = std::min(static_cast<std::uint64_t>(file.st_size), kLargestFile);
  if (offset > size_ || bytes > size_ - offset || bytes > kLongestRange) return false;

  const std::uint64_t window = offset / kWindow;
  if (window >= windows_.size()) windows_.resize(window + 1);
  if (windows_[window].data() != nullptr) return true;
  Result<Mapping> mapping =
      Mapping::Create(fd_.get(), window * kWindow, kWindow + kLongestRange, false);
  if (!mapping.ok()) {
    refusal_ = mapping.status();
    return false;
  }
  windows_[window] = *std::move(mapping);
  return true;
}

}  // namespace plait
