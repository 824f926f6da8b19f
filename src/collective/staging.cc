#include "collective/staging.h"

#include <new>

#include "tensor/strided.h"

namespace plait {
namespace {

bool Collide(const Call& call, int rank) {
  const Tensor& input = *call.input;
  const Tensor& output = *call.output;
  const std::size_t place = call.kind == Collective::kAllGather ? rank * input.bytes() : 0;
  return input.data() != output.data() + place && input.data() < output.data() + output.bytes() &&
         output.data() < input.data() + input.bytes();
}

}  // namespace

Status Staging::Begin(const Call& call, int rank, Operands& operands) {
  operands.input = call.input == nullptr ? nullptr : call.input->data();
  operands.output = call.output == nullptr ? nullptr : call.output->data();
  operands.output_count = call.output == nullptr ? 0 : call.output->count();
  copy_output_ = call.output != nullptr && !NeedsNoStaging(*call.output);
  bool copy_input = call.input != nullptr && !NeedsNoStaging(*call.input);
  if (call.input != nullptr && call.output != nullptr && call.input != call.output &&
      !copy_output_) {
    copy_input |= Collide(call, rank);
  }
  return copy_input || copy_output_ ? Stage(call, copy_input, operands) : Status();
}

Status Staging::Stage(const Call& call, bool copy_input, Operands& operands) {
  try {
    if (copy_output_) operands.output = output_.Reserve(call.output->bytes());
    if (copy_input) {
      std::byte* packed =
          call.input == call.output ? operands.output : input_.Reserve(call.input->bytes());
      Pack(*call.input, packed);
      operands.input = packed;
    }
  } catch (const std::bad_alloc&) {
    return {Code::kResourceExhausted,
            fmt::format("there is no memory for a contiguous copy of {} bytes",
                        call.subject()->bytes())};
  }
  return {};
}

void Staging::Commit(const Call& call) const {
  if (copy_output_) Unpack(output_.data(), *call.output);
}

void Staging::Clear() {
  constexpr std::size_t kMostKept = 64 << 10;
  if (input_.capacity() > kMostKept) input_ = {};
  if (output_.capacity() > kMostKept) output_ = {};
}

}  // namespace plait
