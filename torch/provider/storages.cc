#include "storages.h"

#include <c10/core/Allocator.h>

namespace plait::aten {
namespace {

void Must(const Status& status) {
  if (!status.ok()) throw Refused{status};
}

at::Tensor Flat(const c10::Storage& storage, std::size_t bytes) {
  return Layout{.sizes = {static_cast<std::int64_t>(bytes)}, .strides = {1}}.View(storage);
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
  return {c10::Storage::use_byte_size_t(), bytes, c10::GetAllocator(device_.type()), true};
}

// If it is resized, it moves to memory of its own.
c10::Storage Storages::Borrow(const Tensor& bytes) const {
  const c10::Device device = bytes.accelerator() != nullptr ? device_ : c10::kCPU;
  return {c10::Storage::use_byte_size_t(), bytes.bytes(), c10::DataPtr(bytes.data(), device),
          c10::GetAllocator(device.type()), true};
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
    if (held.accelerator() == context_.accelerator() && held.bytes() >= least &&
        (!entry.written || context_.Owns(input))) {
      entry.storage = Borrow(held);
      entry.lender = input;
    } else {
      entry.storage = Allocate(std::max(least, held.bytes()));
      Flat(entry.storage, held.bytes()).copy_(Flat(Borrow(held), held.bytes()));
    }
  }
}

at::Tensor Storages::View(std::size_t storage, const Layout& layout) const {
  Reader::Require(storage < entries_.size());
  return layout.View(entries_[storage].storage);
}

at::Tensor Storages::OnHost(int input) const {
  const Tensor& held = context_.input(input);
  const at::Tensor bytes = Flat(Borrow(held), held.bytes());
  return bytes.is_cpu() ? bytes : bytes.cpu();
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
  Tensor held = BytesOf(storage, 0, bytes);
  if (!storage.device().is_cpu()) held.set_accelerator(context_.accelerator());
  Must(context_.Adopt(output, std::move(held)));
}

void Storages::Give(at::Tensor result, const Layout& expected) {
  const std::size_t extent = expected.Extent();
  // The forecast is of the CPU's kernel. Each leaves empty some results that only the backward pass
  // of the other would read.
  if (device_.is_cuda() && result.defined() && (extent == 0 || result.numel() == 0))
    result = at::Tensor();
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
    Flat(storage, extent).zero_();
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
