#include "collective/call.h"

#include <fmt/format.h>

#include "base/hash.h"
#include "base/wording.h"
#include "collective/planner.h"
#include "tensor/strided.h"

namespace plait {
namespace {

constexpr std::array<std::string_view, 6> kAlgorithmNames = {
    "auto", "ring", "direct", "one_shot", "recursive_doubling", "tree"};
constexpr int kMostSubdivisions = 64;

template <typename... Args>
[[gnu::cold]] Status Invalid(fmt::format_string<Args...> format, Args&&... args) {
  return {Code::kInvalidArgument, fmt::format(format, std::forward<Args>(args)...)};
}

Status ValidateSubdivisions(const Call& call) {
  const CallOptions& options = *call.options;
  const auto offsets = std::ssize(options.subdivision_offsets);
  if (call.kind != Collective::kAllReduce ||
      (options.algorithm != Algorithm::kAuto && options.algorithm != Algorithm::kRing)) {
    return Invalid("subdivisions apply only to all_reduce with the ring algorithm");
  }
  if (options.subdivisions < 0 || options.subdivisions > kMostSubdivisions ||
      offsets > kMostSubdivisions) {
    return Invalid("subdivisions is {}, but must be from 1 to {}",
                   options.subdivisions != 0 ? options.subdivisions : offsets, kMostSubdivisions);
  }
  if (options.subdivisions != 0 && offsets != 0 && options.subdivisions != offsets) {
    return Invalid("subdivisions is {}, but there are {} offsets", options.subdivisions, offsets);
  }
  return {};
}

Status ValidateAlgorithm(const Call& call) {
  std::vector<std::string_view> names = {Name(Algorithm::kAuto)};
  for (const Algorithm algorithm : AlgorithmsFor(call.kind)) {
    if (algorithm == call.options->algorithm) return {};
    names.push_back(Name(algorithm));
  }
  return NotOneOf("the algorithm", Name(call.options->algorithm), names);
}

[[gnu::cold]] Status Unsupported(const Tensor& tensor, ReduceOp op) {
  std::vector<std::string_view> names;
  for (int other = 0; other < kReduceOpCount; ++other) {
    const auto candidate = static_cast<ReduceOp>(other);
    if (Supports(tensor.dtype(), candidate)) names.push_back(Name(candidate));
  }
  if (names.empty()) {
    return Invalid("the type {} has no operator {}: it can be moved, but not reduced",
                   tensor.type_name(), Name(op));
  }
  return Invalid("the type {} has no operator {}; it has {}", tensor.type_name(), Name(op),
                 fmt::join(names, ", "));
}

Status ValidateOutput(const Call& call, int group_size) {
  const Tensor& output = *call.output;
  if (!output.status().ok()) return output.status();
  if (output.read_only()) return Invalid("the array is read-only, and the call must write to it");
  if (!output.contiguous() && OverlapsItself(output)) {
    return Invalid(
        "elements of the array overlap in memory (shape {}, strides {}), as in a broadcast or "
        "expanded view, and the call must write to it: pass a copy",
        output.shape().ToString(), output.byte_strides().ToString());
  }
  if (call.input == nullptr || (call.input == call.output && call.kind == Collective::kAllReduce)) {
    return {};
  }
  const Tensor& input = *call.input;
  if (input.type_name() != output.type_name() || input.dtype() != output.dtype()) {
    return Invalid("the input is {}, but the output is {}", input.type_name(), output.type_name());
  }
  const std::size_t parts = call.kind == Collective::kAllGather ? group_size : 1;
  if (output.count() != input.count() * parts) {
    return Invalid("the output has {} elements, but needs {}", output.count(),
                   input.count() * parts);
  }
  return {};
}

}  // namespace

std::string_view Name(Algorithm algorithm) { return NameOf(algorithm, kAlgorithmNames); }

Result<Algorithm> ParseAlgorithm(std::string_view name) {
  return Choose<Algorithm>("the algorithm", name, kAlgorithmNames);
}

std::string_view Name(Collective kind) {
  constexpr std::array<std::string_view, 5> kNames = {"an invalid call", "barrier", "all_reduce",
                                                      "broadcast", "all_gather"};
  return NameOf(kind, kNames);
}

Status Validate(const Call& call, int group_size) {
  const CallOptions& options = *call.options;
  if (call.root < 0 || call.root >= group_size) {
    return Invalid("root {} is out of range: the group has ranks 0 to {}", call.root,
                   group_size - 1);
  }
  if (options.timeout && *options.timeout <= Duration::zero()) {
    return Invalid("the timeout must be above zero");
  }
  if (options.algorithm != Algorithm::kAuto) PLAIT_RETURN_IF_ERROR(ValidateAlgorithm(call));
  if (Subdivided(options)) PLAIT_RETURN_IF_ERROR(ValidateSubdivisions(call));
  if (call.input != nullptr && !call.input->status().ok()) return call.input->status();
  if (call.output != nullptr) PLAIT_RETURN_IF_ERROR(ValidateOutput(call, group_size));
  if (call.kind == Collective::kAllReduce && !Supports(call.input->dtype(), call.op)) {
    return Unsupported(*call.input, call.op);
  }
  return {};
}

Signature Sign(const Call& call) {
  const CallOptions& options = *call.options;
  Signature signature = {
      .root = call.root, .kind = call.kind, .op = call.op, .algorithm = options.algorithm};
  Hash detail;
  if (Subdivided(options)) {
    signature.algorithm = Algorithm::kRing;
    detail.Add(options.subdivision_offsets.empty() ? options.subdivisions : 0);
    detail.AddAll(options.subdivision_offsets);
  }
  if (const Tensor* tensor = call.subject()) {
    signature.count = tensor->count();
    signature.dtype = tensor->dtype();
    if (tensor->dtype() == DType::kBytes) detail.AddAll(tensor->type_name());
    if (!options.key.empty()) detail.AddAll(tensor->shape());
  }
  signature.detail = detail.value();
  return signature;
}

std::string Describe(const Call& call) {
  const CallOptions& options = *call.options;
  std::string text(Name(call.kind));
  if (const Tensor* tensor = call.subject()) {
    const bool opaque = tensor->dtype() == DType::kBytes && tensor->type_name() != "bytes";
    text +=
        fmt::format(" of {} {}{}", tensor->count(), opaque ? "bytes of " : "", tensor->type_name());
    if (!options.key.empty()) text += fmt::format(" in shape {}", tensor->shape().ToString());
  }
  if (call.kind == Collective::kAllReduce) text += fmt::format(" with {}", Name(call.op));
  if (call.kind == Collective::kBroadcast) text += fmt::format(" from root {}", call.root);
  if (options.algorithm != Algorithm::kAuto) {
    text += fmt::format(", algorithm {}", Name(options.algorithm));
  }
  if (!options.subdivision_offsets.empty()) {
    text += fmt::format(", subdivision offsets {}", fmt::join(options.subdivision_offsets, " "));
  } else if (options.subdivisions != 0) {
    text += fmt::format(", {} subdivisions", options.subdivisions);
  }
  return text;
}

}  // namespace plait
