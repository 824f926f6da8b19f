// Converting elements from one type to another.
#pragma once

#include "plait/tensor.h"

namespace plait::kernels {

// Both are row-major, with the same count. Reals round to nearest, or to an integer toward zero,
// where they saturate and NaN gives 0. Integers wrap, and a complex number gives its real part.
void Cast(const Tensor& from, const Tensor& to);

}  // namespace plait::kernels
