#include "storages.h"

#include <c10/core/CPUAllocator.h>

namespace plait::aten {
namespace {

void Must(const Status& status) {
  if (!status.ok()) throw Refused{status};
}

// If it is resized, it moves to memory of its own.
c10::Storage Borrow(const Tensor& bytes) {
  return {c10::Storage::use_byte_size_t(), bytes.bytes(), c10::DataPtr(bytes.data(), c10::kCPU),
          c10::GetCPUAllocator(), true};
}

// Whether it can be handed on: nothing else sees its memory, and little of that is wasted.
bool StandsAlone(const at::Tensor& tensor, std::size_t extent) {
  return !tensor._is_zerotensor() && tensor.use_count() == 1 && tensor.storage().use_count() == 1 &&
         tensor.storage().nbytes() <= extent + extent / 2 + 1024;
}

}  // namespace

int Storages::TakeInput() {
  Reader::Require(input_ < context_.inputs());
  return input_++;
}

c10::Storage Storages::Allocate(std::size_t bytes) {
  Must(context_.CheckRoom(bytes));
  return {c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), true};
}

void Storages::Read(Reader& reader) {
  entries_.resize(reader.GetCount());
  for (Entry& entry : entries_) {
    const auto flags = reader.Get<std::uint8_t>();
    const auto least = static_cast<std::size_t>(reader.GetSize());
    entry.written = (flags & kWritten) != 0;
    if ((flags & kHeld) == 0) {
      entry.storage = Allocate(least);
      continue;
    }
    const int input = TakeInput();
    const Tensor& held = context_.input(input);
    if (held.bytes() >= least && (!entry.written || context_.Owns(input))) {
      entry.storage = Borrow(held);
      entry.lender = input;
    } else {
      entry.storage = Allocate(std::max(least, held.bytes()));
      if (held.bytes() > 0) std::memcpy(entry.storage.mutable_data(), held.data(), held.bytes());
    }
  }
}

at::Tensor Storages::View(std::size_t storage, const Layout& layout) const {
  Reader::Require(storage < entries_.size());
  return layout.View(entries_[storage].storage);
}

at::Tensor Storages::NextInput() {
  const Tensor& held = context_.input(TakeInput());
  const Layout flat = {.sizes = {static_cast<std::int64_t>(held.bytes())}, .strides = {1}};
  return flat.View(Borrow(held));
}

void Storages::GiveWritten() {
  for (const Entry& entry : entries_) {
    if (!entry.written) continue;
    if (entry.lender >= 0 && entry.storage.data() == context_.input(entry.lender).data()) {
      Must(context_.Forward(output_++, entry.lender));
    } else {
      Give(output_++, entry.storage, entry.storage.nbytes());
    }
  }
}

void Storages::Give(int output, const c10::Storage& storage, std::size_t bytes) {
  Must(context_.Adopt(output, BytesOf(storage, 0, bytes)));
}

void Storages::Give(at::Tensor result, const Layout& expected) {
  const std::size_t extent = expected.Extent();
  if (result.defined()) {
    const Layout actual = Layout::Of(result);
    TORCH_CHECK(actual.dtype == expected.dtype && actual.sizes == expected.sizes, "it gave ",
                actual.dtype, " of size ", result.sizes(), ", but PyTorch had foreseen ",
                expected.dtype, " of size ", c10::IntArrayRef(expected.sizes));
    if (actual.Matches(expected) && StandsAlone(result, extent)) {
      return Give(output_++, result.storage(), extent);
    }
  }
  const c10::Storage storage = Allocate(extent);
  at::Tensor target = expected.View(storage);
  if (!result.defined() || result._is_zerotensor()) {
    if (extent > 0) std::memset(storage.mutable_data(), 0, extent);
  } else if (extent > 0) {
    for (std::int64_t axis = 0; axis < target.dim(); ++axis) {
      if (target.stride(axis) != 0) continue;
      target = target.narrow(axis, 0, 1);
      result = result.narrow(axis, 0, 1);
    }
    target.copy_(result);
  }
  Give(output_++, storage, extent);
}

}  // namespace plait::aten
