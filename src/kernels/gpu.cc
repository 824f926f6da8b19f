// The built-in ops that a GPU can run: those that only move elements, and those that its reduction
// kernels can compute. None of them converts a type. Models use PyTorch's kernels instead.

#include "kernels/elementwise.h"
#include "kernels/invocation.h"

namespace plait::kernels {
namespace {

Result<Value> InShape(Invocation& call, const Value& value, DType dtype, const Dims& shape) {
  PLAIT_RETURN_IF_ERROR(call.Convert(value, dtype).status());
  if (value->shape() == shape) return value;
  PLAIT_TRY(Value spread, call.Scratch(dtype, shape));
  if (spread->count() > 0) call.Pack(Broadcasted(*value, shape), spread->data());
  return spread;
}

Result<Value> Merged(Invocation& call, ReduceOp op, const Value& a, const Value& b, DType dtype,
                     const Dims& shape) {
  if (!Supports(dtype, op)) return call.NoKernel(fmt::format("{} of {}", Name(op), Name(dtype)));
  PLAIT_TRY(const Value left, InShape(call, a, dtype, shape));
  PLAIT_TRY(const Value right, InShape(call, b, dtype, shape));
  PLAIT_TRY(Value out, call.Scratch(dtype, shape));
  call.Add(command::Reduce{dtype, op, 1, {left->data(), right->data()}, out->data(), out->count()});
  return out;
}

template <ReduceOp kOp>
Status MergeInputs(Invocation& call) {
  PLAIT_TRY(const Spec spec, call.Infer());
  PLAIT_TRY(call.outputs()[0],
            Merged(call, kOp, call.value(0), call.value(1), spec.dtype, *spec.shape));
  return {};
}

// The new elements are made apart, so an update that fails late changes nothing either.
template <bool kAdds>
Status Update(Invocation& call) {
  PLAIT_RETURN_IF_ERROR(call.AllocateInferred().status());
  const Value old = call.Current(0);
  PLAIT_TRY(const Value updated,
            kAdds ? Merged(call, ReduceOp::kSum, old, call.value(1), old->dtype(), old->shape())
                  : InShape(call, call.value(1), old->dtype(), old->shape()));
  call.OnSuccess([&cell = *call.value(0).variable(), updated] {
    const MutexLock lock(cell.mutex);
    cell.current = updated;
  });
  return {};
}

}  // namespace

void AddGpuKernels(Registry& registry) {
  for (const char* name : {"identity", "bitcast", "fill", "reshape", "transpose", "concat", "slice",
                           "variable", "read", "aten"}) {
    registry.AddGpuKernel(name);
  }
  registry.AddGpuKernel("add", MergeInputs<ReduceOp::kSum>);
  registry.AddGpuKernel("multiply", MergeInputs<ReduceOp::kProd>);
  registry.AddGpuKernel("minimum", MergeInputs<ReduceOp::kMin>);
  registry.AddGpuKernel("maximum", MergeInputs<ReduceOp::kMax>);
  registry.AddGpuKernel("assign", Update<false>);
  registry.AddGpuKernel("assign_add", Update<true>);
}

}  // namespace plait::kernels
