// What other kernels share with those that rearrange elements.
#pragma once

#include "kernels/invocation.h"

namespace plait::kernels {

// Axis i of the result is axis order[i] of `value`.
Result<Value> Transposed(Invocation& call, const Value& value, const Ints& order);

// `indices` as places on an axis of `size`. Negative ones count from the end.
Result<Ints> Places(const Tensor& indices, std::int64_t size);
Status CheckIndexType(DType dtype);

// The shape of `whole` with `axis` replaced by all of `indices`.
Dims Indexed(const Dims& whole, std::size_t axis, const Dims& indices);

}  // namespace plait::kernels
