// Applying a function to each pair of elements, with broadcasting.
#pragma once

#include "plait/tensor.h"

namespace plait::kernels {

// One row. An operand either advances with `out` or, if it is `fixed`, stays at one element.
// `out` may be one of them.
struct Row {
  const std::byte* a;
  const std::byte* b;
  std::byte* out;
  std::size_t count;
  bool a_fixed;
  bool b_fixed;
};
using RowLoop = void (*)(const Row&);

// `a` and `b` must broadcast to the shape of `out`.
void ForEachRow(RowLoop loop, const Tensor& a, const Tensor& b, const Tensor& out);

// The loop that adds elements of a type, which must not be a half type.
RowLoop AddLoop(DType dtype);

// A view of `from` in a shape to which it broadcasts.
Tensor Broadcasted(const Tensor& from, const Dims& shape);

// Copies `from` to `out`, to whose shape it must broadcast.
void Spread(const Tensor& from, const Tensor& out);

}  // namespace plait::kernels
