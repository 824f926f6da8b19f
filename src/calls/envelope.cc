#include "calls/envelope.h"

#include <algorithm>
#include <cstdlib>

#include "tensor/huge_pages.h"

namespace plait::calls {

std::optional<Buffer> Buffer::Allocate(std::size_t size) {
  constexpr std::size_t kAlignment = 64;  // As PyTorch's own.
  void* data = nullptr;
  if (WantsHugePages(size)) {
    data = AllocateHugePages(size);
  } else if (size < 4096) {
    data = std::malloc(size + 1);
  } else if (posix_memalign(&data, kAlignment, size) != 0) {
    data = nullptr;
  }
  if (data == nullptr) return std::nullopt;
  Buffer buffer(data, size);
  buffer.memory_ = {buffer.bytes_.data(), Free{size}};
  return buffer;
}

std::optional<Buffer> Buffer::CopyOf(std::span<const std::byte> bytes) {
  std::optional<Buffer> copy = Allocate(bytes.size());
  if (copy) std::ranges::copy(bytes, copy->bytes_.begin());
  return copy;
}

void Buffer::Free::operator()(std::byte* data) const {
  WantsHugePages(size) ? FreeHugePages(data, size) : std::free(data);
}

}  // namespace plait::calls
