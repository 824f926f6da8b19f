#include "kernels/op.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>

#include "base/try.h"
#include "base/wording.h"
#include "tensor/device_name.h"
#include "tensor/shape.h"

namespace plait::kernels {
namespace {

Status LoadPlugin(const std::string& path, std::vector<OpDefinition>& ops) {
  // Without a slash the loader would search its own folders instead of this one.
  const std::string file = path.find('/') == std::string::npos ? "./" + path : path;
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return Invalid("cannot load the plug-in: {}", dlerror());
  void* entry = dlsym(library, "PlaitOpsV1");
  if (entry == nullptr) return Invalid("{} is no plug-in: it lacks PLAIT_PLUGIN", path);
  reinterpret_cast<void (*)(std::vector<OpDefinition>&)>(entry)(ops);
  return {};
}

}  // namespace

Status CheckSignature(const OpSignature& signature) {
  const auto wrong = [&](std::string_view why) {
    return Invalid("the op \"{}\" {}", signature.name, why);
  };
  if (!IsJobName(signature.name)) return wrong("needs a name of letters, digits, _, - and .");
  if (signature.least_inputs < 0 || signature.most_inputs < signature.least_inputs) {
    return wrong("must have 0 <= least_inputs <= most_inputs");
  }
  if (signature.outputs.empty() || signature.outputs.size() > kMostOutputs) {
    return wrong("must have from 1 to 65536 outputs");
  }
  for (const OutputType& output : signature.outputs) {
    if (output.input >= signature.least_inputs || static_cast<int>(output.dtype) >= kDTypeCount) {
      return wrong("has an output whose type is that of an input which may be missing");
    }
  }
  return {};
}

Result<std::size_t> Op::CountOutputs(const Attributes& attributes) const {
  if (!on_storages && infer_all == nullptr) return signature.outputs.size();
  PLAIT_TRY(const std::int64_t count, attributes.Get<std::int64_t>("outputs"));
  if (count >= 1 && count <= kMostOutputs) return static_cast<std::size_t>(count);
  return Invalid("it has {} outputs, but may have 1 to {}", count, kMostOutputs);
}

Status Op::CheckUse(std::size_t inputs, const Attributes& attributes, std::size_t outputs) const {
  PLAIT_TRY(const std::size_t count, CountOutputs(attributes));
  if (outputs != count) return Invalid("it has {} outputs, not {}", count, outputs);
  const int most = std::min(signature.most_inputs, kMostInputs);
  if (std::cmp_less(inputs, signature.least_inputs) || std::cmp_greater(inputs, most)) {
    if (most == signature.least_inputs) return Invalid("it takes {} inputs, not {}", most, inputs);
    return Invalid("it takes {} to {} inputs, not {}", signature.least_inputs, most, inputs);
  }
  for (const auto& [name, value] : attributes.entries()) {
    if (std::ranges::count(signature.attributes, name) > 0) continue;
    if (signature.attributes.empty()) return Invalid("it has no attributes, but got \"{}\"", name);
    return Invalid("it has no attribute \"{}\", only: {}", name,
                   fmt::join(signature.attributes, ", "));
  }
  return {};
}

Status Op::Infer(Specs inputs, const Attributes& attributes, std::vector<Spec>& outputs) const {
  PLAIT_TRY(const std::size_t count, CountOutputs(attributes));
  PLAIT_RETURN_IF_ERROR(CheckUse(inputs.size(), attributes, count));
  if (on_storages) {
    outputs.resize(count, {DType::kUInt8});
    return {};
  }
  if (infer_all != nullptr) {
    std::vector<Spec> inferred;
    PLAIT_RETURN_IF_ERROR(infer_all(inputs, attributes, inferred));
    if (inferred.size() != count)
      return Invalid("it has {} outputs, not {}", inferred.size(), count);
    outputs = std::move(inferred);
    return {};
  }
  if (access == Access::kWrite && !inputs[0].variable) {
    return Invalid("its first input must be a variable");
  }
  if (infer != nullptr) {
    PLAIT_TRY(Spec output, infer(inputs, attributes));
    if (output.shape) PLAIT_RETURN_IF_ERROR(CountElements(output.dtype, *output.shape).status());
    outputs.push_back(std::move(output));
    return {};
  }
  for (const auto [input, fixed] : signature.outputs) {
    DType dtype = input >= 0 ? inputs[input].dtype : fixed;
    if (dtype == DType::kBytes) {
      PLAIT_TRY(dtype, attributes.Get<DType>("dtype"));
    }
    outputs.push_back({dtype});
  }
  return {};
}

const Registry& Registry::Builtin() {
  static const Registry* const builtin = [] {
    auto* registry = new Registry;  // Threads may outlive static destructors.
    for (const auto add :
         {AddArithmetic, AddActivations, AddSources, AddMatmul, AddReductions, AddLayout,
          AddVariables, AddRouting, AddSharedState, AddAten, AddGpuKernels}) {
      add(*registry);
    }
    return registry;
  }();
  return *builtin;
}

Result<std::shared_ptr<const Registry>> Registry::With(std::vector<OpDefinition> own,
                                                       std::span<const std::string> plugins) {
  for (const std::string& path : plugins) PLAIT_RETURN_IF_ERROR(LoadPlugin(path, own));
  auto registry = std::make_shared<Registry>(Builtin());
  for (OpDefinition& definition : own) {
    const std::string name = definition.signature.name;
    PLAIT_RETURN_IF_ERROR(CheckSignature(definition.signature));
    if (definition.compute ? bool{definition.start}
                           : !definition.start && !definition.start_on_gpu) {
      return Invalid("the op \"{}\" needs either `compute` or `start`, or only `start_on_gpu`",
                     name);
    }
    if (!registry->Add({std::move(definition)})) {
      return Invalid("there is an op \"{}\" already", name);
    }
  }
  return std::shared_ptr<const Registry>(std::move(registry));
}

bool Registry::Add(Op op) {
  std::string name = op.signature.name;
  return ops_.emplace(std::move(name), std::move(op)).second;
}

void Registry::AddGpuKernel(std::string_view name, Status (*kernel)(Invocation&)) {
  Op& op = ops_.find(name)->second;
  op.gpu_kernel = kernel != nullptr ? kernel : op.kernel;
}

Result<const Op*> Registry::Find(std::string_view name) const {
  if (const auto entry = ops_.find(name); entry != ops_.end()) return &entry->second;
  std::vector<std::string_view> names;
  for (const auto& [known, op] : ops_) {
    if (!known.starts_with('_')) names.emplace_back(known);
  }
  return Invalid("there is no op \"{}\"{}", name, SuggestNearest(name, names));
}

std::vector<OpSignature> Registry::Added() const {
  std::vector<OpSignature> added;
  for (const auto& [name, op] : ops_) {
    if (!Builtin().Has(name)) added.push_back(op.signature);
  }
  return added;
}

}  // namespace plait::kernels
