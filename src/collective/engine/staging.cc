#include "collective/engine/staging.h"

#include <algorithm>
#include <new>

#include "base/out_of_memory.h"
#include "tensor/strided.h"

namespace plait {
namespace {

// Notes where the parts in one of the side's tensors begin.
template <typename Pointer>
void AddParts(const Side& side, std::byte* data, std::vector<Pointer>& starts) {
  starts.push_back(data);
  for (std::size_t part = 1; !side.listed && part < side.parts; ++part) {
    starts.push_back(data += side.CountOf(part - 1) * SizeOf(side.tensors[0].dtype()));
  }
}

}  // namespace

Status Staging::Begin(const Call& call, int rank, Buffers& buffers, DeviceRun* device) {
  device_ = device;
  try {
    Stage(call, rank);
  } catch (const std::bad_alloc&) {
    return OutOfMemory("a contiguous copy of the tensor");
  }
  buffers.inputs = inputs_;
  buffers.outputs = outputs_;
  return device != nullptr ? device->error() : Status();
}

void Staging::Stage(const Call& call, int rank) {
  inputs_.clear();
  outputs_.clear();
  // A receive may fill only the start of its tensor, and the rest must stay.
  const bool keeps = call.in_place() || call.kind == Collective::kRecv;
  for (const Tensor& tensor : call.output.tensors) {
    AddParts(call.output, NeedsNoStaging(tensor) ? tensor.data() : Copy(tensor, keeps), outputs_);
  }
  if (call.in_place() && call.input.parts == 1) {
    inputs_.push_back(outputs_[0]);
    return;
  }
  for (std::size_t index = 0; const Tensor& tensor : call.input.tensors) {
    const bool usable = NeedsNoStaging(tensor) && !Collides(call, index, rank);
    ++index;
    AddParts(call.input, usable ? tensor.data() : Copy(tensor, true), inputs_);
  }
}

std::byte* Staging::Copy(const Tensor& tensor, bool packed) {
  std::byte* data = device_ != nullptr ? device_->Allocate(tensor.bytes())
                                       : on_host_.emplace_back().Reserve(tensor.bytes());
  if (packed) Repack(tensor, true, data);
  return copies_.emplace_back(data);
}

void Staging::Repack(const Tensor& tensor, bool packs, std::byte* packed) const {
  if (tensor.count() == 0) return;
  if (device_ != nullptr) return device_->Add(command::Repack{tensor, packs, packed});
  packs ? Pack(tensor, packed) : Unpack(packed, tensor);
}

// An input may be the very output that is made from it. Any other overlap could spoil it unread.
bool Staging::Collides(const Call& call, std::size_t index, int rank) const {
  const Side& input = call.input;
  const std::size_t element = SizeOf(input.tensors[0].dtype());
  const std::size_t own_input = input.parts > 1 ? rank : 0;
  const std::size_t own_output = outputs_.size() > 1 ? rank : 0;
  const std::byte* begin = input.tensors[index].data();
  for (std::size_t part = index; part < (input.listed ? index + 1 : input.parts); ++part) {
    const std::byte* end = begin + input.CountOf(part) * element;
    for (std::size_t out = 0; out < outputs_.size(); ++out) {
      const bool same = part == own_input && out == own_output && begin == outputs_[out];
      const std::byte* out_end = outputs_[out] + call.output.CountOf(out) * element;
      if (!same && begin < out_end && outputs_[out] < end) return true;
    }
    begin = end;
  }
  return false;
}

void Staging::Commit(const Call& call) const {
  for (auto copy = copies_.begin(); const Tensor& tensor : call.output.tensors) {
    if (!NeedsNoStaging(tensor)) Repack(tensor, false, *copy++);
  }
}

}  // namespace plait
