#include "kernels/invocation.h"

#include <algorithm>

#include "kernels/cast.h"
#include "tensor/shape.h"
#include "tensor/strided.h"

namespace plait::kernels {

Status Invocation::CheckVariables() const {
  if (const Cell* cell = op_.access == Access::kNone ? nullptr : inputs_[0].variable();
      cell != nullptr && cell->dropped.load(std::memory_order_relaxed)) {
    return Invalid("the variable has been dropped");
  }
  for (std::size_t i = op_.access == Access::kNone ? 0 : 1; i < inputs_.size(); ++i) {
    if (inputs_[i].variable() != nullptr) {
      return Invalid("input {} is a variable, which must be read first", i);
    }
  }
  return {};
}

bool Invocation::TryInHurry(Status& status) {
  const auto on_host = [](const Value& input) { return input->accelerator() == nullptr; };
  if (op_.kernel == nullptr || accelerator() != nullptr || !std::ranges::all_of(inputs_, on_host)) {
    return false;
  }
  hurried_ = true;
  status = CheckVariables();
  if (status.ok()) status = op_.kernel(*this);
  return !gave_up_;
}

Status Invocation::NoKernel(std::string_view what) const {
  return Invalid("{} has no kernel for {}", what, device_.name);
}

Status Invocation::BringInputs() {
  const bool runs = accelerator() != nullptr ? op_.gpu_kernel != nullptr || op_.start_on_gpu
                                             : op_.kernel != nullptr || op_.compute || op_.start;
  if (!runs) return NoKernel(fmt::format("the op \"{}\"", op_.signature.name));
  std::vector<Future<>> copies;
  for (Value& input : inputs_) {
    // PyTorch wants some of its inputs on the host, and knows which.
    if (op_.on_storages && input->accelerator() == nullptr) continue;
    if (!device_.memory.Holds(input)) copies.push_back(device_.memory.Bring(input));
  }
  for (const Future<>& copy : copies) PLAIT_RETURN_IF_ERROR(copy.Wait());
  return {};
}

Future<> Invocation::StartOnGpu() {
  if (op_.start_on_gpu) return op_.start_on_gpu(*this);
  gpu_ = std::make_unique<OnGpu>();
  const Status status = op_.gpu_kernel(*this);
  if (op_.on_storages) {
    // PyTorch has put its work on the default stream, even if the op has failed since.
    Future<> ended = accelerator()->After(nullptr);
    if (status.ok()) return ended;
    ended.WaitFor(Duration::max());
  }
  if (!status.ok() || gpu_->batch.commands.empty()) return Future<>::Ready(status);
  return accelerator()->Run(Accelerator::Stream::kCompute, std::move(gpu_->batch));
}

Future<> Invocation::Start(const CancellationScope& scope, Resources& resources,
                           table::Origin origin) {
  origin_ = origin;
  scope_ = &scope;
  resources_ = &resources;
  Status status = CheckVariables();
  try {
    if (status.ok()) status = BringInputs();
    if (status.ok() && accelerator() != nullptr) return StartOnGpu();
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

Status Invocation::Finish(const Status& outcome) {
  if (const auto gpu = std::move(gpu_); gpu && gpu->effect && outcome.ok()) gpu->effect();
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
  Result<Value> value = device_.memory.Allocate(dtype, shape);
  if (gpu_ && value.ok()) gpu_->used.push_back(*value);
  return value;
}

Value Invocation::Current(int input) {
  Cell* cell = inputs_[input].variable();
  Value value = cell != nullptr ? cell->Read() : inputs_[input];
  if (gpu_) gpu_->used.push_back(value);
  return value;
}

void Invocation::Pack(const Tensor& strided, std::byte* packed) {
  gpu_ ? Add(command::Repack{strided, true, packed}) : plait::Pack(strided, packed);
}

void Invocation::Unpack(std::byte* packed, const Tensor& strided) {
  gpu_ ? Add(command::Repack{strided, false, packed}) : plait::Unpack(packed, strided);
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
  if (gpu_) return NoKernel(fmt::format("a cast from {} to {}", Name(value->dtype()), Name(dtype)));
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
  if (tensor.accelerator() != nullptr && tensor.accelerator() != accelerator()) {
    return {Code::kInternal, fmt::format("the kernel's output {} is on another device", output)};
  }
  const Memory& memory = tensor.accelerator() != nullptr ? device_.memory : device_.host;
  PLAIT_TRY(outputs_[output], Value::Adopt(memory.ledger, std::move(tensor)));
  return {};
}

Status Invocation::CheckRoom(std::size_t bytes) const {
  const std::shared_ptr<Ledger>& ledger = device_.memory.ledger;
  if (!ledger) return {};
  PLAIT_RETURN_IF_ERROR(ledger->Charge(bytes));
  ledger->Refund(bytes);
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
