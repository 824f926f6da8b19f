// The device suite's benchmark mode.
#pragma once

#include <span>

#include "plait/accelerator.h"

namespace plait {

// Prints two tables, with a row for each size. Fails on an error or a wrong result.
Status BenchDevice(Accelerator& device, std::span<const std::size_t> sizes);

}  // namespace plait
