#include "tensor/gpus.h"

#include <dlfcn.h>

#include <atomic>
#include <filesystem>

#include "base/try.h"
#include "base/wording.h"

namespace plait {
namespace {

Status NoGpu(std::string_view why) {
  return {Code::kFailedPrecondition, fmt::format("no GPU can be used: {}", why)};
}

Result<const GpuEntry*> Load() {
  // A program may have linked the library in.
  void* entry = dlsym(RTLD_DEFAULT, "PlaitGpusV1");
  if (entry == nullptr) {
    Dl_info own = {};
    dladdr(reinterpret_cast<void*>(&Load), &own);
    const auto path = std::filesystem::path(own.dli_fname).replace_filename("libplait_cuda.so");
    if (std::error_code ignored; !exists(path, ignored)) {
      return NoGpu("this Plait was built without CUDA. Build it again with nvcc on PATH");
    }
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    entry = library == nullptr ? nullptr : dlsym(library, "PlaitGpusV1");
    if (entry == nullptr) return NoGpu(dlerror());
  }
  return reinterpret_cast<decltype(&PlaitGpusV1)>(entry)();
}

const Result<const GpuEntry*>& Entry() {
  static const auto* const entry = new Result<const GpuEntry*>(Load());
  return *entry;
}

std::atomic<void (*)()> release_cached{nullptr};  // Publishes nothing.

}  // namespace

void OnGpuShortage(void (*release)()) { release_cached.store(release, std::memory_order_relaxed); }

void ReleaseCachedGpuMemory() {
  if (const auto release = release_cached.load(std::memory_order_relaxed)) release();
}

Result<int> CountGpus() {
  PLAIT_RETURN_IF_ERROR(Entry().status());
  Result<int> count = (*Entry())->count();
  return count.ok() ? count : NoGpu(count.status().message());
}

Result<Accelerator*> OpenGpu(int index) {
  PLAIT_TRY(const int count, CountGpus());
  if (index >= 0 && index < count) return (*Entry())->open(index);
  return Invalid("there is no GPU {}: CUDA shows this process {}, from 0 on", index, count);
}

}  // namespace plait
