#include "kernels/invocation.h"

#include "kernels/cast.h"
#include "tensor/shape.h"

namespace plait::kernels {

Status Invocation::CheckVariables() const {
  for (std::size_t i = op_.access == Access::kNone ? 0 : 1; i < inputs_.size(); ++i) {
    if (inputs_[i].variable() != nullptr) {
      return Invalid("input {} is a variable, which must be read first", i);
    }
  }
  return {};
}

bool Invocation::TryInHurry(Status& status) {
  if (op_.kernel == nullptr) return false;
  hurried_ = true;
  status = CheckVariables();
  if (status.ok()) status = op_.kernel(*this);
  return !gave_up_;
}

Future<> Invocation::Start(const CancellationScope& scope) {
  scope_ = &scope;
  Status status = CheckVariables();
  try {
    if (status.ok() && op_.start) return op_.start(*this);
    if (status.ok()) status = op_.kernel != nullptr ? op_.kernel(*this) : op_.compute(*this);
  } catch (const std::bad_alloc&) {
    status = {Code::kResourceExhausted, "the kernel ran out of memory"};
  } catch (const std::exception& error) {
    status = {Code::kInternal, fmt::format("the kernel threw an exception: {}", error.what())};
  } catch (...) {
    status = {Code::kInternal, "the kernel threw an exception"};
  }
  return Future<>::Ready(status);
}

Status Invocation::Finish(const Status& outcome) const {
  if (!outcome.ok() || op_.kernel != nullptr) return outcome;
  PLAIT_TRY(const std::vector<Spec> declared, InferAll());
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    if (!outputs_[i]) return {Code::kInternal, fmt::format("the kernel did not set output {}", i)};
    if (outputs_[i]->dtype() != declared[i].dtype) {
      return {Code::kInternal, fmt::format("the kernel's output {} is {}, but was declared as {}",
                                           i, Name(outputs_[i]->dtype()), Name(declared[i].dtype))};
    }
  }
  return {};
}

Status Invocation::GiveUp() {
  static const auto* const too_large = new Status(Code::kInternal, "the work is too large");
  gave_up_ = true;
  return *too_large;
}

Result<std::vector<Spec>> Invocation::InferAll() const {
  std::vector<Spec> specs;
  specs.reserve(inputs_.size());
  for (const Value& value : inputs_) specs.push_back(SpecOf(value));
  std::vector<Spec> outputs;
  PLAIT_RETURN_IF_ERROR(op_.Infer(specs, attributes_, outputs));
  return outputs;
}

Result<Spec> Invocation::Infer() const {
  PLAIT_TRY(std::vector<Spec> outputs, InferAll());
  return std::move(outputs[0]);
}

Result<Value> Invocation::Scratch(DType dtype, const Dims& shape) {
  PLAIT_TRY(const std::size_t count, CountElements(dtype, shape));
  PLAIT_RETURN_IF_ERROR(Expect(count));
  return Value::Allocate(device_.ledger, dtype, shape);
}

Result<Value> Invocation::Reuse(std::span<Value> spare, DType dtype, const Dims& shape) {
  for (const Value& value : spare) {
    if (value.unique() && value->dtype() == dtype && value->shape() == shape) {
      PLAIT_RETURN_IF_ERROR(Expect(value->count()));
      hurried_ = false;
      return value;
    }
  }
  return Scratch(dtype, shape);
}

Result<Value> Invocation::Convert(const Value& value, DType dtype) {
  if (value->dtype() == dtype) return value;
  PLAIT_TRY(Value converted, Scratch(dtype, value->shape()));
  Cast(*value, *converted);
  return converted;
}

Status Invocation::CheckOutput(int output) const {
  if (output >= 0 && std::cmp_less(output, outputs_.size())) return {};
  return {Code::kInternal, fmt::format("the op has no output {}", output)};
}

Status Invocation::Adopt(int output, Tensor tensor) {
  PLAIT_RETURN_IF_ERROR(CheckOutput(output));
  PLAIT_TRY(outputs_[output], Value::Adopt(device_.ledger, std::move(tensor)));
  return {};
}

Status Invocation::CheckRoom(std::size_t bytes) const {
  if (!device_.ledger) return {};
  PLAIT_RETURN_IF_ERROR(device_.ledger->Charge(bytes));
  device_.ledger->Refund(bytes);
  return {};
}

Result<const Tensor*> Invocation::Allocate(int output, DType dtype, const Dims& shape) {
  PLAIT_RETURN_IF_ERROR(CheckOutput(output));
  PLAIT_TRY(outputs_[output], Scratch(dtype, shape));
  return &*outputs_[output];
}

Result<const Tensor*> Invocation::AllocateInferred() {
  PLAIT_TRY(const Spec spec, Infer());
  return Allocate(0, spec.dtype, *spec.shape);
}

Status Invocation::Forward(int output, int input) {
  if (output < 0 || std::cmp_greater_equal(output, outputs_.size()) || input < 0 ||
      input >= inputs()) {
    return {Code::kInternal, fmt::format("the op lacks output {} or input {}", output, input)};
  }
  outputs_[output] = inputs_[input];
  return {};
}

}  // namespace plait::kernels
