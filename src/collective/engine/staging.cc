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

bool IsLargeAndStrided(const Tensor& tensor) {
  return tensor.bytes() > kLongestPayload && !NeedsNoStaging(tensor);
}

bool MayOverlap(const Tensor& a, const Tensor& b) {
  if (a.count() == 0 || b.count() == 0) return false;
  const std::span<const std::byte> x = Extent(a);
  const std::span<const std::byte> y = Extent(b);
  return std::less()(x.data(), y.data() + y.size()) && std::less()(y.data(), x.data() + x.size());
}

// Output is then written before all input has been read.
bool GoesPiecewise(const Call& call) {
  if (std::ranges::none_of(call.input.tensors, IsLargeAndStrided) &&
      std::ranges::none_of(call.output.tensors, IsLargeAndStrided)) {
    return false;
  }
  if (call.in_place() && call.input.parts == 1) return true;
  return std::ranges::none_of(call.input.tensors, [&](const Tensor& input) {
    return std::ranges::any_of(call.output.tensors,
                               [&](const Tensor& output) { return MayOverlap(input, output); });
  });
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
  buffers.strided_inputs = strided_inputs_;
  buffers.strided_outputs = strided_outputs_;
  return device != nullptr ? device->error() : Status();
}

void Staging::Stage(const Call& call, int rank) {
  inputs_.clear();
  outputs_.clear();
  strided_inputs_.clear();
  strided_outputs_.clear();
  const bool piecewise = device_ == nullptr && GoesPiecewise(call);
  // A receive may fill only the start of its tensor, and the rest must stay.
  const bool keeps = call.in_place() || call.kind == Collective::kRecv;
  for (std::size_t index = 0; index < call.output.tensors.size(); ++index) {
    const Tensor& tensor = call.output.tensors[index];
    if (NeedsNoStaging(tensor)) {
      AddParts(call.output, tensor.data(), outputs_);
    } else if (piecewise) {
      AddPiecewise(call.output, index, keeps, outputs_, strided_outputs_);
    } else {
      AddParts(call.output, MakeCopy({&tensor, 0, tensor.bytes()}, keeps, true), outputs_);
    }
  }
  if (call.in_place() && call.input.parts == 1) {
    inputs_.push_back(outputs_[0]);
    strided_inputs_ = strided_outputs_;
    return;
  }
  for (std::size_t index = 0; index < call.input.tensors.size(); ++index) {
    const Tensor& tensor = call.input.tensors[index];
    if (NeedsNoStaging(tensor) && (piecewise || !Collides(call, index, rank))) {
      AddParts(call.input, tensor.data(), inputs_);
    } else if (piecewise) {
      AddPiecewise(call.input, index, true, inputs_, strided_inputs_);
    } else {
      AddParts(call.input, MakeCopy({&tensor, 0, tensor.bytes()}, true, false), inputs_);
    }
  }
}

template <typename Pointer>
void Staging::AddPiecewise(const Side& side, std::size_t index, bool read,
                           std::vector<Pointer>& starts, std::vector<StridedPart>& strided) {
  const Tensor& tensor = side.tensors[index];
  std::size_t first = 0;
  for (std::size_t part = index; part < (side.listed ? index + 1 : side.parts); ++part) {
    const std::size_t bytes = side.CountOf(part) * SizeOf(tensor.dtype());
    if (bytes > kLongestPayload) {
      starts.push_back(nullptr);
      strided.resize(part);
      strided.push_back({&tensor, first});
    } else {
      starts.push_back(
          MakeCopy({&tensor, first, bytes}, read, std::is_same_v<Pointer, std::byte*>));
    }
    first += bytes;
  }
}

std::byte* Staging::MakeCopy(Copy copy, bool read, bool written) {
  copy.data = device_ != nullptr ? device_->Allocate(copy.bytes)
                                 : on_host_.emplace_back().Reserve(copy.bytes);
  if (read) Repack(copy, true);
  if (written) written_.push_back(copy);
  return copy.data;
}

void Staging::Repack(const Copy& copy, bool packs) const {
  const auto& [tensor, first, bytes, data] = copy;
  if (bytes == 0) return;
  if (device_ != nullptr) return device_->Add(command::Repack{*tensor, packs, data});
  packs ? Pack(*tensor, first, bytes, data) : Unpack(data, *tensor, first, bytes);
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

void Staging::Commit() const {
  for (const Copy& copy : written_) Repack(copy, false);
}

}  // namespace plait
