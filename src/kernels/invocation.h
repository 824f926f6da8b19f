// One run of one kernel.
//
// A built-in kernel is first tried in a hurry, on the thread that schedules. If it finds that its
// work is large it gives up, before any effect, and is run again on its device's thread.
//
// That thread first brings the inputs into the device's memory. On a GPU the kernel then only adds
// commands to a batch, and the op ends when that has. So every value that exists is whole.
#pragma once

#include "base/try.h"
#include "base/wording.h"
#include "kernels/op.h"
#include "kernels/resources.h"
#include "table/request.h"
#include "tensor/reduce.h"
#include "tensor/value.h"

namespace plait::table {
class Service;
}  // namespace plait::table

namespace plait::kernels {

// In elements touched. This much takes about as long as handing the work to another thread.
inline constexpr std::size_t kSmallWork = 32 << 10;

struct Device {
  std::string name;
  int index = 0;  // In its worker.
  Memory memory;
  Memory host;
  table::Service* state = nullptr;  // Its worker's.
};

class Invocation final : public KernelContext {
 public:
  // The op's use must have been checked, and every input must be live.
  Invocation(const Op& op, const Attributes& attributes, const Device& device,
             std::span<Value> inputs, std::span<Value> outputs, std::uint64_t seed)
      : op_(op),
        attributes_(attributes),
        device_(device),
        inputs_(inputs),
        outputs_(outputs),
        seed_(seed) {}

  // Returns whether the kernel ran, and then `status` is its outcome.
  bool TryInHurry(Status& status);
  // For the device's thread. Finish takes the future's outcome, and checks the kernel's outputs.
  Future<> Start(const CancellationScope& scope, Resources& resources, table::Origin origin = {});
  Status Finish(const Status& outcome);

  int inputs() const override { return static_cast<int>(inputs_.size()); }
  const Tensor& input(int index) const override { return *inputs_[index]; }
  const Attributes& attributes() const override { return attributes_; }
  std::string_view device() const override { return device_.name; }
  Accelerator* accelerator() const override { return device_.memory.accelerator; }
  std::uint64_t seed() const override { return seed_; }
  CancellationScope cancellation() const override { return *scope_; }
  Result<const Tensor*> Allocate(int output, DType dtype, const Dims& shape) override;
  Status Forward(int output, int input) override;
  Status Adopt(int output, Tensor tensor) override;
  bool Owns(int input) const override { return inputs_[input].unique(); }
  Status CheckRoom(std::size_t bytes) const override;

  // The rest is for built-in kernels.

  Value& value(int input) { return inputs_[input]; }
  std::span<Value> outputs() { return outputs_; }
  table::Service& state() const { return *device_.state; }
  table::Origin origin() const { return origin_; }  // Unknown in a hurry.
  // Checks the inputs as they really are, and gives the one output's type and shape.
  Result<Spec> Infer() const;
  Result<std::vector<Spec>> InferAll() const;
  // Both Infer and Allocate.
  Result<const Tensor*> AllocateInferred();
  // An error to return at once, if the kernel is in a hurry and the work is large.
  Status Expect(std::size_t work) { return hurried_ && work > kSmallWork ? GiveUp() : Status(); }
  Result<Value> Scratch(DType dtype, const Dims& shape);
  // Like Scratch, but takes one of `spare` if it fits and nobody else holds it. The kernel can no
  // longer give up afterwards.
  Result<Value> Reuse(std::span<Value> spare, DType dtype, const Dims& shape);
  // `value` itself if it has that type.
  Result<Value> Convert(const Value& value, DType dtype);
  // These two work on any device.
  void Pack(const Tensor& strided, std::byte* packed);
  void Unpack(std::byte* packed, const Tensor& strided);
  // These two only on a GPU.
  void Add(Command command) { gpu_->batch.commands.push_back(std::move(command)); }
  void OnSuccess(std::function<void()> effect) { gpu_->effect = std::move(effect); }
  // For a kernel that is to use a variable's elements, which must not go while the GPU reads them.
  Value Current(int input);
  Status NoKernel(std::string_view what) const;
  Status Yield(Value value, DType dtype) {
    if (value->dtype() != dtype) {
      PLAIT_TRY(value, Convert(value, dtype));
    }
    outputs_[0] = std::move(value);
    return {};
  }

 private:
  struct OnGpu {
    Batch batch;
    std::vector<Value> used;
    std::function<void()> effect;
  };

  Result<std::shared_ptr<void>> FindStepResource(std::string_view name, const std::type_info& type,
                                                 const Resources::Make& make) override {
    return resources_->Find(device_.index, name, type, make);
  }
  Status GiveUp();
  Status BringInputs();
  Future<> StartOnGpu();
  Status CheckVariables() const;
  Status CheckOutput(int output) const;

  const Op& op_;
  const Attributes& attributes_;
  const Device& device_;
  const std::span<Value> inputs_;
  const std::span<Value> outputs_;
  const std::uint64_t seed_;
  const CancellationScope* scope_ = nullptr;
  Resources* resources_ = nullptr;
  table::Origin origin_;
  std::unique_ptr<OnGpu> gpu_;
  bool hurried_ = false;
  bool gave_up_ = false;
};

inline Spec SpecOf(const Value& value) {
  if (value.variable() == nullptr) return {value->dtype(), value->shape()};
  const Value current = value.variable()->Read();
  return {current->dtype(), current->shape(), true};
}

}  // namespace plait::kernels
