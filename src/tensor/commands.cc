#include "tensor/commands.h"

#include "base/wording.h"
#include "tensor/reduce.h"

namespace plait {
namespace {

// A misaligned access would end all work on a GPU, PyTorch's too.
Status CheckAligned(const std::byte* data, DType dtype) {
  const std::size_t alignment = SizeOf(dtype) / (dtype >= DType::kComplex64 ? 2 : 1);
  if (reinterpret_cast<std::uintptr_t>(data) % alignment == 0) return {};
  return Invalid("elements of {} must be aligned to {} bytes", Name(dtype), alignment);
}

Status Check(const command::Copy& /*any*/) { return {}; }

Status Check(const command::Reduce& reduce) {
  if (static_cast<int>(reduce.dtype) >= kDTypeCount || !Supports(reduce.dtype, reduce.op)) {
    return Invalid("{} is not defined for {}", Name(reduce.op), Name(reduce.dtype));
  }
  if (reduce.operands.empty() || reduce.operands.size() > command::Reduce::kMostOperands) {
    return Invalid("a reduction on a device takes 1 to {} operands, not {}",
                   command::Reduce::kMostOperands, reduce.operands.size());
  }
  if (reduce.divisor < 1 || (reduce.divisor > 1 && reduce.op != ReduceOp::kMean)) {
    return Invalid("{} cannot have the divisor {}", Name(reduce.op), reduce.divisor);
  }
  for (const std::byte* operand : reduce.operands)
    PLAIT_RETURN_IF_ERROR(CheckAligned(operand, reduce.dtype));
  return CheckAligned(reduce.out, reduce.dtype);
}

Status Check(const command::Convert& convert) {
  const DType wide = Widened(convert.narrow);
  if (wide == convert.narrow) return Invalid("{} has no wider type", Name(wide));
  PLAIT_RETURN_IF_ERROR(CheckAligned(convert.from, convert.widens ? convert.narrow : wide));
  return CheckAligned(convert.to, convert.widens ? wide : convert.narrow);
}

Status Check(const command::Repack& repack) { return repack.strided.status(); }

Status Check(const command::Launch& launch) {
  return launch.enqueue ? Status() : Invalid("a launch has nothing to enqueue");
}

}  // namespace

Status CheckBatch(const Batch& batch) {
  for (const Command& command : batch.commands) {
    PLAIT_RETURN_IF_ERROR(std::visit([](const auto& it) { return Check(it); }, command));
  }
  return {};
}

}  // namespace plait
