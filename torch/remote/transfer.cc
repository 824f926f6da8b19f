#include "transfer.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>

#include "op.h"
#include "python.h"

namespace plait::remote {
namespace {

bool Plain(const at::Tensor& tensor) {
  return !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
}

// A tensor whose storage is just its elements, and has been written.
at::Tensor Whole(const at::Tensor& tensor) {
  Remote::Checked(tensor).Recover();
  return Remote::Checked(tensor).contents && Fills(tensor) && Plain(tensor) ? tensor
                                                                            : tensor.clone();
}

// Whether the bytes of `source`, packed, are all that the storage of `target` is to hold.
bool Replaces(const at::Tensor& target, const at::Tensor& source) {
  return Fills(target) && Layout::Packed(source).Matches(Layout::Of(target));
}

void CopyOnWorker(const at::Tensor& target, const at::Tensor& source) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  static const auto* const traits = new Traits(op);
  torch::jit::Stack stack = {target, source, false};
  RunOp(op, *traits, stack);
}

}  // namespace

at::Tensor Pack(const at::Tensor& tensor) {
  TORCH_CHECK(!tensor.has_storage() || tensor.storage().device().is_cpu(),
              "a tensor that only stands for one cannot be sent to a worker");
  const Layout layout = Layout::Packed(tensor);
  if (tensor.is_non_overlapping_and_dense() && Plain(tensor)) return tensor;
  return at::empty_strided(layout.sizes, layout.strides, tensor.options()).copy_(tensor);
}

Tensor BytesOf(const at::Tensor& tensor) {
  return aten::BytesOf(tensor.storage(), tensor.storage_offset() * tensor.itemsize(),
                       tensor.nbytes());
}

at::Tensor Fetch(const at::Tensor& tensor) {
  const at::Tensor whole = Whole(tensor);
  auto bytes = std::make_unique<Tensor>(Wait(Remote::Of(whole)->contents->handle.Fetch()));
  if (bytes->bytes() < whole.nbytes()) return Fetch(whole.clone());  // Its storage has grown.
  std::byte* const data = bytes->data();
  c10::DataPtr memory(
      data, bytes.release(), [](void* held) { delete static_cast<Tensor*>(held); }, c10::kCPU);
  return Layout::Of(whole).View({c10::Storage::use_byte_size_t(), whole.nbytes(), std::move(memory),
                                 c10::GetCPUAllocator(), true});
}

void Copy(const at::Tensor& target, const at::Tensor& source) {
  if (target.is_same(source) || target.is_meta()) return;
  Remote* to = target.is_privateuseone() ? &Remote::Checked(target) : nullptr;
  const Remote* from = source.is_privateuseone() ? &Remote::Checked(source) : nullptr;
  if (to == nullptr) return void(target.copy_(Fetch(source)));
  if (from == nullptr && !source.is_cpu()) return Copy(target, source.cpu());
  if ((from != nullptr && (from->place == to->place || from->place->owner != to->place->owner)) ||
      !Replaces(target, source)) {
    return CopyOnWorker(target, source);
  }
  const Site site = UserSite();
  const Place& place = *to->place;
  to->Hold(from != nullptr ? Remote::Of(Whole(source))->At(to->place, site)
                           : place.cluster.Upload(BytesOf(Pack(source)), place.options, site));
  RaiseIfInterrupted();
}

at::Tensor CopyTo(const at::Tensor& source, c10::Device device) {
  TORCH_CHECK(!source.is_meta() || device.is_meta(), "a tensor on the meta device has no values");
  if (device.is_cpu()) return Fetch(source);
  const Layout layout = Layout::Packed(source);
  at::Tensor target =
      at::empty_strided(layout.sizes, layout.strides, source.options().device(device));
  Copy(target, source);
  return target;
}

void Load(const at::Tensor& target, const at::Tensor& source) {
  Remote& remote = *Remote::Of(target);
  const Place& place = *remote.place;
  const at::Tensor staged =
      MakeTensor(remote.place, Layout::Packed(source),
                 place.cluster.UploadInPlace(BytesOf(Pack(source)), place.options, UserSite()));
  const Handle& handle = Remote::Of(staged)->contents->handle;
  Wait(handle.Ready());
  Replaces(target, source) ? remote.Hold(handle) : CopyOnWorker(target, staged);
  Wait(remote.contents->handle.Ready());
}

}  // namespace plait::remote
