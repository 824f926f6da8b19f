// Variables. An update checks everything before it writes, so one that fails changes nothing. Its
// output is an empty tensor, which only says that it has happened.

#include <algorithm>

#include "kernels/elementwise.h"
#include "kernels/layout.h"
#include "kernels/rules.h"

namespace plait::kernels {
namespace {

Result<Spec> InferVariable(Specs inputs, const Attributes& /*none*/) {
  return Spec{inputs[0].dtype, inputs[0].shape, true};
}

// A copy in the worker's own memory, where the value is a constant that came with the request.
Result<Value> Kept(Invocation& call, const Value& value) {
  if (value.charged()) return value;
  PLAIT_TRY(Value copy, call.Scratch(value->dtype(), value->shape()));
  Spread(*value, *copy);
  return copy;
}

Status MakeVariable(Invocation& call) {
  PLAIT_TRY(Value initial, Kept(call, call.value(0)));
  call.outputs()[0] = Value::Variable(std::move(initial));
  return {};
}

Result<Spec> InferRead(Specs inputs, const Attributes& /*none*/) {
  return Spec{inputs[0].dtype, inputs[0].shape};
}

Status Read(Invocation& call) {
  call.outputs()[0] = call.Current(0);
  return {};
}

Result<Spec> CheckUpdate(const Spec& target, const Spec& update) {
  if (KindOf(update.dtype) > KindOf(target.dtype)) {
    return Invalid("a variable of {} cannot take {} without a cast", Name(target.dtype),
                   Name(update.dtype));
  }
  const Result<std::optional<Dims>> both = Broadcast(target.shape, update.shape);
  if (!both.ok() || (*both && *both != target.shape)) {
    return Invalid("an update of shape {} does not fit {}", update.shape->ToString(),
                   target.shape->ToString());
  }
  return Spec{DType::kBool, Dims{0}};
}

Result<Spec> InferAssign(Specs inputs, const Attributes& /*none*/) {
  return CheckUpdate(inputs[0], inputs[1]);
}

Result<Spec> InferScatter(Specs inputs, const Attributes& /*none*/) {
  PLAIT_RETURN_IF_ERROR(CheckIndexType(inputs[1].dtype));
  Spec rows = {inputs[0].dtype};
  if (inputs[0].shape && inputs[0].shape->empty()) return Invalid("a scalar has no rows");
  if (inputs[0].shape && inputs[1].shape) {
    rows.shape = Indexed(*inputs[0].shape, 0, *inputs[1].shape);
  }
  return CheckUpdate(rows, inputs[2]);
}

// `value` with this type and shape.
Result<Value> Fitted(Invocation& call, const Value& value, DType dtype, const Dims& shape) {
  PLAIT_TRY(Value converted, call.Convert(value, dtype));
  if (converted->shape() == shape) return converted;
  PLAIT_TRY(Value spread, call.Scratch(dtype, shape));
  Spread(*converted, *spread);
  return spread;
}

template <Status (*kUpdate)(Invocation&, Value&)>
Status Update(Invocation& call) {
  PLAIT_RETURN_IF_ERROR(call.AllocateInferred().status());
  Cell& cell = *call.value(0).variable();
  const MutexLock lock(cell.mutex);
  return kUpdate(call, cell.current);
}

Status Assign(Invocation& call, Value& current) {
  PLAIT_TRY(const Value fitted, Fitted(call, call.value(1), current->dtype(), current->shape()));
  PLAIT_TRY(current, Kept(call, fitted));
  return {};
}

Status AssignAdd(Invocation& call, Value& current) {
  const DType working = Working(current->dtype());
  PLAIT_TRY(const Value update, call.Convert(call.value(1), working));
  Value widened;
  if (working != current->dtype()) {
    PLAIT_TRY(widened, call.Convert(current, working));
  }
  Value& old = widened ? widened : current;
  PLAIT_TRY(const Value sum, call.Reuse({&old, 1}, working, old->shape()));
  ForEachRow(AddLoop(working), *old, *update, *sum);
  PLAIT_TRY(current, call.Convert(sum, current->dtype()));
  return {};
}

Status ScatterAdd(Invocation& call, Value& current) {
  const DType dtype = current->dtype();
  const Dims shape = current->shape();
  const Dims rows = Indexed(shape, 0, call.input(1).shape());
  PLAIT_RETURN_IF_ERROR(call.Expect(call.input(1).count() + Product(rows, 0, rows.size())));
  PLAIT_TRY(const Ints places, Places(call.input(1), shape[0]));
  PLAIT_TRY(const Value updates, Fitted(call, call.value(2), Working(dtype), rows));
  const auto width = static_cast<std::int64_t>(Product(shape, 1, shape.size()));
  if (updates->count() == 0) return {};
  Value widened;
  if (IsHalf(dtype)) {
    PLAIT_TRY(widened, call.Scratch(DType::kFloat32, {width}));
  }
  if (!current.unique()) {
    PLAIT_TRY(Value copy, call.Scratch(dtype, shape));
    Spread(*current, *copy);
    current = std::move(copy);
  }
  const RowLoop add = AddLoop(Working(dtype));
  const std::byte* update = updates->data();
  for (const std::int64_t place : places) {
    std::byte* row = current->data() + place * width * SizeOf(dtype);
    std::byte* sum = widened ? widened->data() : row;
    if (widened) Widen(dtype, row, sum, width);
    add({sum, update, sum, static_cast<std::size_t>(width), false, false});
    if (widened) Narrow(dtype, sum, row, width);
    update += width * SizeOf(updates->dtype());
  }
  return {};
}

Op Using(Access access, Op op, int selector = -1) {
  op.access = access;
  op.selector = selector;
  return op;
}

}  // namespace

void AddVariables(Registry& registry) {
  registry.Add(MakeOp("variable", 1, InferVariable, MakeVariable));
  registry.Add(Using(Access::kRead, MakeOp("read", 1, InferRead, Read)));
  registry.Add(Using(Access::kWrite, MakeOp("assign", 2, InferAssign, Update<Assign>)));
  registry.Add(Using(Access::kWrite, MakeOp("assign_add", 2, InferAssign, Update<AssignAdd>)));
  registry.Add(
      Using(Access::kWrite, MakeOp("scatter_add", 3, InferScatter, Update<ScatterAdd>), 1));
}

}  // namespace plait::kernels
