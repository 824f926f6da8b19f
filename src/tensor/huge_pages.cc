#include "tensor/huge_pages.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdlib>
#include <map>
#include <utility>

#include "base/mutex.h"

namespace plait {
namespace {

struct SparePages {
  static constexpr std::size_t kMostBytes = 64 << 20;

  static SparePages& Get() {
    static SparePages* const spares = [] {
      const auto unlock = []() PLAIT_UNCHECKED { Get().mutex.unlock(); };
      pthread_atfork([]() PLAIT_UNCHECKED { Get().mutex.lock(); }, unlock, unlock);
      return new SparePages;  // Values may outlive static destructors.
    }();
    return *spares;
  }

  Mutex mutex;  // Held across fork.
  std::multimap<std::size_t, void*> by_size PLAIT_GUARDED_BY(mutex);
  std::size_t bytes PLAIT_GUARDED_BY(mutex) = 0;
};

}  // namespace

void* AllocateHugePages(std::size_t bytes) {
  SparePages& spares = SparePages::Get();
  MutexLock lock(spares.mutex);
  if (const auto spare = spares.by_size.extract(bytes)) {
    spares.bytes -= bytes;
    return spare.mapped();
  }
  const auto unwanted = std::exchange(spares.by_size, {});
  spares.bytes = 0;
  lock.unlock();
  for (const auto& [size, spare] : unwanted) std::free(spare);
  void* data = nullptr;
  if (posix_memalign(&data, kHugePage, bytes) != 0) return nullptr;
  madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

void FreeHugePages(void* data, std::size_t bytes) {
  SparePages& spares = SparePages::Get();
  if (const MutexLock lock(spares.mutex); spares.bytes + bytes <= SparePages::kMostBytes) {
    spares.by_size.emplace(bytes, data);
    spares.bytes += bytes;
    return;
  }
  std::free(data);
}

}  // namespace plait
