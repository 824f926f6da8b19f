#include "kernels/layout.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "kernels/dispatch.h"
#include "kernels/rules.h"
#include "tensor/shape.h"

namespace plait::kernels {
namespace {

Result<Spec> InferReshape(Specs inputs, const Attributes& attributes) {
  PLAIT_TRY(Ints sizes, attributes.Get<Ints>("shape"));
  const Dims wanted(sizes);
  const auto free = std::ranges::find(sizes, -1);
  if (free != sizes.end()) *free = 1;
  PLAIT_TRY(const std::size_t given, CountElements(inputs[0].dtype, Dims(sizes)));
  const std::optional<Dims>& shape = inputs[0].shape;
  if (!shape) return Spec{inputs[0].dtype, free == sizes.end() ? wanted : shape};
  const std::size_t count = Product(*shape, 0, shape->size());
  if (free == sizes.end() ? given != count : given == 0 || count % given != 0) {
    return Invalid("the shape {} cannot become {}", shape->ToString(), wanted.ToString());
  }
  if (free != sizes.end()) *free = static_cast<std::int64_t>(count / given);
  return Spec{inputs[0].dtype, Dims(sizes)};
}

Result<Spec> InferBitcast(Specs inputs, const Attributes& attributes) {
  PLAIT_TRY(const DType dtype, attributes.Get<DType>("dtype"));
  if (dtype == DType::kBytes) return Unsupported(dtype);
  const std::optional<Dims>& shape = inputs[0].shape;
  if (!shape) return Spec{dtype};
  const std::size_t bytes = Product(*shape, 0, shape->size()) * SizeOf(inputs[0].dtype);
  if (bytes % SizeOf(dtype) != 0) return Invalid("{} bytes cannot be {}", bytes, Name(dtype));
  return Spec{dtype, Dims{static_cast<std::int64_t>(bytes / SizeOf(dtype))}};
}

// It copies, since PyTorch writes to a storage that nobody else seems to hold.
Status Bitcast(Invocation& call) {
  PLAIT_TRY(const Tensor* output, call.AllocateInferred());
  call.Pack(call.input(0), output->data());
  return {};
}

Status Reshape(Invocation& call) {
  PLAIT_TRY(const Spec spec, call.Infer());
  return call.Yield(call.value(0).View(0, *spec.shape), spec.dtype);
}

Result<Ints> Permutation(const Dims& shape, const Attributes& attributes) {
  Ints reversed(shape.size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  PLAIT_TRY(Ints order, attributes.Get<Ints>("axes", reversed));
  for (std::int64_t& axis : order) {
    PLAIT_TRY(axis, Axis(axis, shape));
  }
  if (!std::ranges::is_permutation(order, reversed)) {
    return Invalid("{} does not name each axis of the shape {} once", Dims(order).ToString(),
                   shape.ToString());
  }
  return order;
}

Dims Permuted(std::span<const std::int64_t> values, const Ints& order) {
  Dims permuted;
  for (const std::int64_t axis : order) permuted.push_back(values[axis]);
  return permuted;
}

Result<Spec> InferTranspose(Specs inputs, const Attributes& attributes) {
  if (!inputs[0].shape) return inputs[0];
  PLAIT_TRY(const Ints order, Permutation(*inputs[0].shape, attributes));
  return Spec{inputs[0].dtype, Permuted(*inputs[0].shape, order)};
}

Status Transpose(Invocation& call) {
  PLAIT_TRY(const Ints order, Permutation(call.input(0).shape(), call.attributes()));
  PLAIT_TRY(call.outputs()[0], Transposed(call, call.value(0), order));
  return {};
}

Ints ByteStrides(DType dtype, const Dims& shape) {
  Ints strides = BroadcastStrides(shape, shape);
  const bool empty = std::ranges::count(shape, 0) > 0;
  for (std::int64_t& stride : strides) {
    stride = empty ? 0 : stride * static_cast<std::int64_t>(SizeOf(dtype));
  }
  return strides;
}

// An index as NumPy's basic ones, in four numbers an entry: its kind, and a start, stop and step.
struct Selection {
  enum Kind : std::uint8_t { kRange, kOne, kNewAxis, kEllipsis };

  static Result<Selection> Of(DType dtype, const Dims& whole, const Attributes& attributes) {
    PLAIT_TRY(const Ints index, attributes.Get<Ints>("index"));
    std::size_t named = 0;
    int ellipses = 0;
    for (std::size_t i = 0; i < index.size(); i += 4) {
      if (i + 4 > index.size() || index[i] < kRange || index[i] > kEllipsis) {
        return Invalid("the index is not in entries of a kind, a start, a stop and a step");
      }
      named += index[i] <= kOne ? 1 : 0;
      ellipses += index[i] == kEllipsis ? 1 : 0;
    }
    if (ellipses > 1) return Invalid("an index can have only one ellipsis");
    if (named > whole.size()) return Invalid("too many indices for the shape {}", whole.ToString());

    const Ints strides = ByteStrides(dtype, whole);
    Selection selection;
    std::size_t axis = 0;
    const auto keep = [&](std::size_t end) {
      for (; axis < end; ++axis) selection.Add(whole[axis], strides[axis]);
    };
    for (std::size_t i = 0; i < index.size(); i += 4) {
      if (index[i] == kEllipsis) {
        keep(axis + whole.size() - named);
      } else if (index[i] == kNewAxis) {
        selection.Add(1, 0);
      } else {
        PLAIT_RETURN_IF_ERROR(selection.Take(&index[i], whole[axis], strides[axis]));
        ++axis;
      }
    }
    keep(whole.size());
    return selection;
  }

  void Add(std::int64_t size, std::int64_t stride) {
    shape.push_back(size);
    byte_strides.push_back(stride);
  }

  Status Take(const std::int64_t* entry, std::int64_t size, std::int64_t stride) {
    const std::int64_t step = std::max(entry[3], -std::numeric_limits<std::int64_t>::max());
    if (entry[0] == kOne) {
      if (entry[1] < -size || entry[1] >= size) {
        return Invalid("the index {} is out of range for an axis of size {}", entry[1], size);
      }
      offset += (entry[1] < 0 ? entry[1] + size : entry[1]) * stride;
      return {};
    }
    if (step == 0) return Invalid("the step of a slice cannot be zero");
    const std::int64_t back = step < 0 ? 1 : 0;
    const auto place = [&](std::int64_t at) {
      return std::clamp(at < 0 ? at + size : at, -back, size - back);
    };
    const std::int64_t span = (place(entry[2]) - place(entry[1])) * (step < 0 ? -1 : 1);
    const std::int64_t count = span > 0 ? (span - 1) / std::abs(step) + 1 : 0;
    if (count > 0) offset += place(entry[1]) * stride;
    Add(count, count > 1 ? step * stride : 0);
    return {};
  }

  Dims shape;
  Dims byte_strides;
  std::int64_t offset = 0;
};

Result<Spec> InferSlice(Specs inputs, const Attributes& attributes) {
  const Spec& x = inputs[0];
  if (!x.shape) return Spec{x.dtype};
  PLAIT_TRY(const Selection selection, Selection::Of(x.dtype, *x.shape, attributes));
  return Spec{x.dtype, selection.shape};
}

Status Slice(Invocation& call) {
  const Value x = call.Current(0);
  PLAIT_TRY(const Selection part, Selection::Of(x->dtype(), x->shape(), call.attributes()));
  PLAIT_TRY(const Tensor* out, call.Allocate(0, x->dtype(), part.shape));
  call.Pack(Tensor(x->data() + part.offset, x->dtype(), part.shape, part.byte_strides),
            out->data());
  return {};
}

Result<std::size_t> GivenAxis(const Attributes& attributes, const Dims& shape) {
  PLAIT_TRY(const std::int64_t axis, attributes.Get<std::int64_t>("axis", 0));
  return Axis(axis, shape);
}

Result<Spec> InferGather(Specs inputs, const Attributes& attributes) {
  PLAIT_RETURN_IF_ERROR(CheckIndexType(inputs[1].dtype));
  if (!inputs[0].shape || !inputs[1].shape) return Spec{inputs[0].dtype};
  PLAIT_TRY(const std::size_t axis, GivenAxis(attributes, *inputs[0].shape));
  return Spec{inputs[0].dtype, Indexed(*inputs[0].shape, axis, *inputs[1].shape)};
}

Status Gather(Invocation& call) {
  const Value x = call.Current(0);
  const Dims& shape = x->shape();
  PLAIT_RETURN_IF_ERROR(call.Expect(call.input(1).count()));
  PLAIT_TRY(const std::size_t axis, GivenAxis(call.attributes(), shape));
  PLAIT_TRY(const Ints places, Places(call.input(1), shape[axis]));
  PLAIT_TRY(const Tensor* out,
            call.Allocate(0, x->dtype(), Indexed(shape, axis, call.input(1).shape())));
  const std::size_t run = Product(shape, axis + 1, shape.size()) * SizeOf(x->dtype());
  const std::byte* from = x->data();
  for (std::byte* to = out->data(); to != out->data() + out->bytes(); from += shape[axis] * run) {
    for (const std::int64_t place : places) to = std::copy_n(from + place * run, run, to);
  }
  return {};
}

Result<Spec> InferConcat(Specs inputs, const Attributes& attributes) {
  Spec spec = {inputs[0].dtype};
  for (const Spec& input : inputs) spec.dtype = Promote(spec.dtype, input.dtype);
  if (std::ranges::any_of(inputs, [](const Spec& input) { return !input.shape; })) return spec;
  const Dims& first = *inputs[0].shape;
  PLAIT_TRY(const std::size_t axis, GivenAxis(attributes, first));
  std::int64_t total = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Dims& shape = *inputs[i].shape;
    bool fits = shape.size() == first.size();
    for (std::size_t k = 0; fits && k < shape.size(); ++k) fits = k == axis || shape[k] == first[k];
    if (!fits || __builtin_add_overflow(total, shape[axis], &total)) {
      return Invalid("the shapes {} of input 0 and {} of input {} cannot be joined along axis {}",
                     first.ToString(), shape.ToString(), i, axis);
    }
  }
  spec.shape = Indexed(first, axis, {total});
  return spec;
}

Status Concat(Invocation& call) {
  PLAIT_TRY(const Tensor* out, call.AllocateInferred());
  if (out->count() == 0) return {};
  PLAIT_TRY(const std::size_t axis, GivenAxis(call.attributes(), out->shape()));
  const std::size_t rows = Product(out->shape(), 0, axis);
  std::byte* to = out->data();
  for (int i = 0; i < call.inputs(); ++i) {
    PLAIT_TRY(const Value part, call.Convert(call.value(i), out->dtype()));
    const std::size_t run = part->bytes() / rows;
    const auto size = [](std::size_t count) { return static_cast<std::int64_t>(count); };
    const Tensor place(to, DType::kUInt8, {size(rows), size(run)}, {size(out->bytes() / rows), 1});
    call.Unpack(part->data(), place);
    to += run;
  }
  return {};
}

}  // namespace

Result<Value> Transposed(Invocation& call, const Value& value, const Ints& order) {
  if (std::ranges::is_sorted(order)) return value;
  PLAIT_TRY(Value out, call.Scratch(value->dtype(), Permuted(value->shape(), order)));
  const Dims strides = Permuted(ByteStrides(value->dtype(), value->shape()), order);
  call.Pack(Tensor(value->data(), value->dtype(), out->shape(), strides), out->data());
  return out;
}

Status CheckIndexType(DType dtype) {
  return IsInteger(dtype) ? Status() : Invalid("indices must be integers, not {}", Name(dtype));
}

Result<Ints> Places(const Tensor& indices, std::int64_t size) {
  PLAIT_RETURN_IF_ERROR(CheckIndexType(indices.dtype()));
  return WithType(indices.dtype(), [&]<typename T>(T /*zero*/) -> Result<Ints> {
    Ints places;
    if constexpr (std::is_integral_v<T>) {
      places.reserve(indices.count());
      for (const T index : indices.elements<T>()) {
        if (std::cmp_less(index, -size) || std::cmp_greater_equal(index, size)) {
          return Invalid("the index {} is out of range for an axis of size {}", index, size);
        }
        places.push_back(static_cast<std::int64_t>(index) + (std::cmp_less(index, 0) ? size : 0));
      }
    }
    return places;
  });
}

Dims Indexed(const Dims& whole, std::size_t axis, const Dims& indices) {
  Dims shape = Axes(whole, 0, axis);
  for (const std::int64_t size : indices) shape.push_back(size);
  for (std::size_t i = axis + 1; i < whole.size(); ++i) shape.push_back(whole[i]);
  return shape;
}

void AddLayout(Registry& registry) {
  registry.Add(MakeOp("bitcast", 1, InferBitcast, Bitcast, {"dtype"}));
  registry.Add(MakeOp("reshape", 1, InferReshape, Reshape, {"shape"}));
  registry.Add(MakeOp("transpose", 1, InferTranspose, Transpose, {"axes"}));
  Op concat = MakeOp("concat", 1, InferConcat, Concat, {"axis"});
  concat.signature.most_inputs = kMostInputs;
  registry.Add(std::move(concat));
  // These two take a variable as it is, so that only the rows that they pick leave its device.
  Op slice = MakeOp("slice", 1, InferSlice, Slice, {"index"});
  Op gather = MakeOp("gather", 2, InferGather, Gather, {"axis"});
  slice.access = gather.access = Access::kRead;
  gather.selector = 1;
  registry.Add(std::move(slice));
  registry.Add(std::move(gather));
}

}  // namespace plait::kernels
