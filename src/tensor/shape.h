// Checking a shape before memory is found for it.
#pragma once

#include "plait/tensor.h"

namespace plait {

// Fails for an unknown type, a negative size, or a shape past the limits.
Result<std::size_t> CountElements(DType dtype, const Dims& shape);

}  // namespace plait
