#include "kernels/elementwise.h"

#include "kernels/rules.h"
#include "tensor/strided.h"

namespace plait::kernels {

void ForEachRow(RowLoop loop, const Tensor& a, const Tensor& b, const Tensor& out) {
  const std::size_t count = out.count();
  if (count == 0) return;
  if ((a.count() == count || a.count() == 1) && (b.count() == count || b.count() == 1)) {
    return loop({a.data(), b.data(), out.data(), count, a.count() != count, b.count() != count});
  }
  const Dims& shape = out.shape();
  const Ints a_strides = BroadcastStrides(a.shape(), shape);
  const Ints b_strides = BroadcastStrides(b.shape(), shape);

  // A row is as many of the last axes as each operand treats alike.
  Row row = {.count = 1};
  std::size_t outer = shape.size();
  for (; outer > 0; row.count *= shape[--outer]) {
    if (shape[outer - 1] == 1) continue;
    const bool a_fixed = a_strides[outer - 1] == 0;
    const bool b_fixed = b_strides[outer - 1] == 0;
    if (row.count > 1 && (a_fixed != row.a_fixed || b_fixed != row.b_fixed)) break;
    row.a_fixed = a_fixed;
    row.b_fixed = b_fixed;
  }
  Ints index(outer);
  std::int64_t in_a = 0;
  std::int64_t in_b = 0;
  for (std::size_t done = 0; done < count; done += row.count) {
    row.a = a.data() + in_a * SizeOf(a.dtype());
    row.b = b.data() + in_b * SizeOf(b.dtype());
    row.out = out.data() + done * SizeOf(out.dtype());
    loop(row);
    for (std::size_t axis = outer; axis-- > 0;) {
      const bool wraps = ++index[axis] == shape[axis];
      const std::int64_t step = wraps ? 1 - std::exchange(index[axis], 0) : 1;
      in_a += step * a_strides[axis];
      in_b += step * b_strides[axis];
      if (!wraps) break;
    }
  }
}

Tensor Broadcasted(const Tensor& from, const Dims& shape) {
  Ints strides = BroadcastStrides(from.shape(), shape);
  for (std::int64_t& stride : strides) stride *= static_cast<std::int64_t>(SizeOf(from.dtype()));
  return {from.data(), from.dtype(), shape, Dims(strides)};
}

void Spread(const Tensor& from, const Tensor& out) {
  if (out.count() > 0) Pack(Broadcasted(from, out.shape()), out.data());
}

}  // namespace plait::kernels
