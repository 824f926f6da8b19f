// Python arrays as tensors, without copies. All of this needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "plait/tensor.h"

namespace plait::python {

enum class Use : std::uint8_t { kRead, kWritten };

// Takes anything with the buffer protocol or DLPack. The tensor keeps the array alive.
Result<Tensor> ViewArray(nanobind::handle array, Use use = Use::kRead);

// A tensor may be dropped on a thread of the library, which must never wait for the GIL. Its array
// is then let go here, which every call does on its way out.
void ReleaseArrays();

}  // namespace plait::python
