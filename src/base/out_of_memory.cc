#include "base/out_of_memory.h"

#include <fmt/core.h>

#include <atomic>
#include <new>

namespace plait {
namespace {

constexpr std::size_t kBytesSetAside = 4 << 20;

std::atomic<char*> memory_set_aside{nullptr};

}  // namespace

void SetMemoryAside() {
  if (memory_set_aside.load() != nullptr) return;
  delete[] memory_set_aside.exchange(new (std::nothrow) char[kBytesSetAside]);
}

Status OutOfMemory(std::string_view purpose) {
  delete[] memory_set_aside.exchange(nullptr);
  return {Code::kResourceExhausted, fmt::format("there is no memory for {}", purpose)};
}

}  // namespace plait
