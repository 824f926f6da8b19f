#include "collective/validation.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/clock.h"
#include "base/wording.h"
#include "collective/algorithms/planner.h"
#include "collective/engine/staging.h"
#include "plait/accelerator.h"
#include "plait/group.h"
#include "tensor/strided.h"

namespace plait {
namespace {

constexpr int kMostSubdivisions = 64;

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

Status ValidateRank(const Call& call, int rank, int size) {
  const bool sends = call.kind == Collective::kSend;
  if (IsTransfer(call.kind)) {
    if (!call.options->key.empty()) return Invalid("sends and receives match by tag, not by key");
    if (call.root == rank) return Invalid("rank {} cannot send to or receive from itself", rank);
    if (!sends && call.root == kAnySource && size > 1) return {};
  }
  if (call.kind == Collective::kAllReduce || (call.root >= 0 && call.root < size)) return {};
  return Invalid("{} {} is out of range: the group has ranks 0 to {}",
                 !IsTransfer(call.kind) ? "root"
                 : sends                ? "destination"
                                        : "source",
                 call.root, size - 1);
}

Status ValidateWritable(const Tensor& tensor) {
  if (tensor.read_only()) return Invalid("the array is read-only, and the call must write to it");
  if (tensor.contiguous() || !OverlapsItself(tensor)) return {};
  return Invalid(
      "elements of the array overlap in memory (shape {}, strides {}), as in a broadcast or "
      "expanded view, and the call must write to it: pass a copy",
      tensor.shape().ToString(), tensor.byte_strides().ToString());
}

// As in `[x] * size`, which would keep only whichever part came last.
Status ValidateApart(std::span<const Tensor> outputs) {
  const auto overlap = FindOverlap(outputs);
  if (!overlap) return {};
  return Invalid("parts {} and {} of the output overlap in memory: give each an array of its own",
                 overlap->first, overlap->second);
}

Status ValidateParts(const Side& side, std::string_view name) {
  if (side.listed) {
    if (side.tensors.size() == side.parts) return {};
    return Invalid("the {} is a list of {}, but needs a tensor for each of {} ranks", name,
                   side.tensors.size(), side.parts);
  }
  const std::size_t count = side.tensors[0].count();
  if (side.counts.empty()) {
    if (count % side.parts == 0) return {};
    return Invalid("the {} has {} elements, which do not make {} equal parts", name, count,
                   side.parts);
  }
  std::size_t left = count;
  bool fits = side.counts.size() == side.parts;
  for (const std::size_t part : side.counts) fits &= !__builtin_sub_overflow(left, part, &left);
  if (fits && left == 0) return {};
  return Invalid("the {} has {} elements for {} ranks, but its parts have [{}]", name, count,
                 side.parts, fmt::join(side.counts, ", "));
}

Status ValidateSide(const Call& call, const Side& side, bool written) {
  if (!side) return {};
  const std::string_view name = written ? "output" : "input";
  for (const Tensor& tensor : side.tensors) {
    if (!tensor.status().ok()) return tensor.status();
    if (written) PLAIT_RETURN_IF_ERROR(ValidateWritable(tensor));
  }
  if (side.parts > 1 || side.listed || !side.counts.empty())
    PLAIT_RETURN_IF_ERROR(ValidateParts(side, name));
  if (written && side.listed) PLAIT_RETURN_IF_ERROR(ValidateApart(side.tensors));
  const Tensor* subject = call.subject();
  const Accelerator* accelerator = call.accelerator();
  for (const Tensor& tensor : side.tensors) {
    if (tensor.accelerator() != accelerator && tensor.count() > 0) {
      return Invalid("the call has a tensor on {}, but the {} is {}", accelerator->name(), name,
                     tensor.accelerator() != nullptr ? "on " + tensor.accelerator()->name()
                                                     : "in host memory");
    }
    if (subject == nullptr || &tensor == subject) continue;
    if (tensor.dtype() != subject->dtype() || tensor.type_name() != subject->type_name()) {
      return Invalid("the call has {}, but the {} is {}", subject->type_name(), name,
                     tensor.type_name());
    }
  }
  return {};
}

Status ValidateResidual(const Call& call, const Tensor& residual) {
  if (!Compressed(*call.options) || call.kind != Collective::kAllReduce)
    return Invalid("a residual applies only to an all_reduce that is compressed");
  PLAIT_RETURN_IF_ERROR(residual.status());
  const std::size_t count = call.subject()->count();
  if (residual.dtype() != DType::kFloat32 || residual.count() != count) {
    return Invalid("the residual has {} {}, but must have {} float32", residual.count(),
                   residual.type_name(), count);
  }
  if (residual.read_only() || residual.accelerator() != nullptr || !NeedsNoStaging(residual))
    return Invalid("the residual must be writable, contiguous, aligned and in host memory");
  for (const Side* side : {&call.input, &call.output}) {
    if (FindOverlap(std::array{residual, side->tensors[0]}))
      return Invalid("the residual overlaps the tensor in memory: give it an array of its own");
  }
  return {};
}

Status ValidateCompression(const Call& call) {
  const CallOptions& options = *call.options;
  if (options.compress > Compression::kInt8)
    return ParseCompression(Name(options.compress)).status();
  if (call.kind != Collective::kAllReduce && call.kind != Collective::kReduceScatter)
    return Invalid("compression applies only to all_reduce and reduce_scatter");
  if (call.subject()->dtype() != DType::kFloat32 || !Adds(call.op)) {
    return Invalid("only a sum or a mean of float32 can be compressed, not {} with {}",
                   call.subject()->type_name(), Name(call.op));
  }
  if (call.accelerator() != nullptr) {
    return Invalid("only host memory can be compressed, but the tensor is on {}",
                   call.accelerator()->name());
  }
  if (options.algorithm != Algorithm::kAuto || Subdivided(options))
    return Invalid("a compressed call has its own algorithm, so none can be forced");
  return {};
}

}  // namespace

Status ValidateOptions(const Call& call) {
  const CallOptions& options = *call.options;
  if (options.timeout && *options.timeout <= Duration::zero()) {
    return Invalid("the timeout must be above zero, not {:g} s", Seconds(*options.timeout));
  }
  if (options.algorithm != Algorithm::kAuto) PLAIT_RETURN_IF_ERROR(ValidateAlgorithm(call));
  return Subdivided(options) ? ValidateSubdivisions(call) : Status();
}

Status Validate(const Call& call, int rank, int size) {
  PLAIT_RETURN_IF_ERROR(ValidateRank(call, rank, size));
  PLAIT_RETURN_IF_ERROR(ValidateOptions(call));
  if (call.in_place() && call.kind == Collective::kAllReduce) {
    PLAIT_RETURN_IF_ERROR(call.input.tensors[0].status());
    PLAIT_RETURN_IF_ERROR(ValidateWritable(call.input.tensors[0]));
  } else {
    PLAIT_RETURN_IF_ERROR(ValidateSide(call, call.input, false));
    PLAIT_RETURN_IF_ERROR(ValidateSide(call, call.output, true));
    if (call.input && call.output) {
      const std::size_t in = call.input.CountOf(call.input.parts > 1 ? rank : 0);
      const std::size_t out = call.output.CountOf(call.output.parts > 1 ? rank : 0);
      if (in != out) {
        return Invalid("this rank's own part has {} elements in the input, but {} in the output",
                       in, out);
      }
    }
  }
  if (Compressed(*call.options)) PLAIT_RETURN_IF_ERROR(ValidateCompression(call));
  if (call.options->residual)
    PLAIT_RETURN_IF_ERROR(ValidateResidual(call, *call.options->residual));
  if (Reduces(call.kind) && !Supports(call.subject()->dtype(), call.op)) {
    return Unsupported(*call.subject(), call.op);
  }
  return {};
}

}  // namespace plait
