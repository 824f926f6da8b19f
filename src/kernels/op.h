// An op as the runtime knows it, and the table of them.
#pragma once

#include <map>
#include <memory>
#include <span>

#include "plait/kernel.h"

namespace plait::kernels {

class Invocation;

inline constexpr int kMostInputs = 1 << 16;
inline constexpr int kMostOutputs = 1 << 16;

// What an op does with a variable as its first input. No other input can be one.
enum class Access : std::uint8_t { kNone, kRead, kWrite };

using Specs = std::span<const Spec>;

struct Op : OpDefinition {
  Result<std::size_t> CountOutputs(const Attributes& attributes) const;
  // The outputs of an op that is given these, or what is wrong with them.
  Status Infer(Specs inputs, const Attributes& attributes, std::vector<Spec>& outputs) const;
  Status CheckUse(std::size_t inputs, const Attributes& attributes, std::size_t outputs) const;

  // The rest is for built-in ops, whose kernels may run on any thread if the work is small.
  Status (*kernel)(Invocation&) = nullptr;
  // For a GPU. It touches elements only through the commands that it adds.
  Status (*gpu_kernel)(Invocation&) = nullptr;
  Result<Spec> (*infer)(Specs, const Attributes&) = nullptr;  // Of the one output.
  // Instead, for an op that has as many as its attribute "outputs" says.
  Status (*infer_all)(Specs, const Attributes&, std::vector<Spec>&) = nullptr;
  Access access = Access::kNone;
  // If it is stateful, it is in order only with its like on the device that it asks for.
  bool on_shared_state = false;
  // The input, if any, that holds indices or a condition, and so has no say in the others' type.
  int selector = -1;
  // Its result is not of its inputs' type, so a plain integer need not fit that.
  bool takes_any_number = false;
  // It has as many outputs as its attribute "outputs" says. Outside a function, the handles of the
  // inputs that "consumes" lists end with it, so that it can write to what it alone holds.
  bool on_storages = false;
};

// Immutable once shared.
class Registry {
 public:
  static const Registry& Builtin();
  static std::shared_ptr<const Registry> Shared() { return {std::shared_ptr<void>(), &Builtin()}; }

  // The built-in ops, with `own` and those of the plug-ins, which are never unloaded.
  static Result<std::shared_ptr<const Registry>> With(std::vector<OpDefinition> own,
                                                      std::span<const std::string> plugins);

  // Keeps the op that has the name already, if one does, and says whether none did.
  bool Add(Op op);
  // The op must exist. Without a `kernel`, its own serves on a GPU too.
  void AddGpuKernel(std::string_view name, Status (*kernel)(Invocation&) = nullptr);
  bool Has(std::string_view name) const { return ops_.contains(name); }
  // The error suggests the nearest name.
  Result<const Op*> Find(std::string_view name) const;
  // Those that are not built in.
  std::vector<OpSignature> Added() const;

 private:
  std::map<std::string, Op, std::less<>> ops_;
};

Status CheckSignature(const OpSignature& signature);

// Each is defined beside its kernels.
void AddArithmetic(Registry& registry);
void AddActivations(Registry& registry);
void AddSources(Registry& registry);
void AddMatmul(Registry& registry);
void AddReductions(Registry& registry);
void AddLayout(Registry& registry);
void AddVariables(Registry& registry);
void AddRouting(Registry& registry);
void AddSharedState(Registry& registry);
void AddAten(Registry& registry);
void AddGpuKernels(Registry& registry);

// A built-in op with one output.
inline Op MakeOp(std::string name, int inputs, decltype(Op::infer) infer,
                 decltype(Op::kernel) kernel, std::vector<std::string> attributes = {}) {
  Op op;
  op.signature = {.name = std::move(name),
                  .least_inputs = inputs,
                  .most_inputs = inputs,
                  .attributes = std::move(attributes)};
  op.infer = infer;
  op.kernel = kernel;
  return op;
}

}  // namespace plait::kernels
