// What the CUDA library, which is loaded only when it is used, gives to this one.
#pragma once

#include "plait/accelerator.h"

namespace plait {

struct GpuEntry {
  Result<int> (*count)();
  Accelerator* (*open)(int index);  // The index is below the count.
};

// Calls what OnGpuShortage was given.
void ReleaseCachedGpuMemory();

}  // namespace plait

// NOLINTNEXTLINE(readability-identifier-naming): it is looked up by this name.
extern "C" const plait::GpuEntry* PlaitGpusV1();
