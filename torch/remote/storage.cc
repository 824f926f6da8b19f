#include "storage.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "python.h"

namespace plait::remote {
namespace {

void DeleteRemote(void* remote) { delete static_cast<Remote*>(remote); }

// Libraries find shared storages by comparing addresses, so each has a range of its own. No memory
// is ever there.
void* NextAddress(std::size_t bytes) {
  constexpr std::uint64_t kFirst = std::uint64_t{1} << 62;
  static std::atomic<std::uint64_t> used{0};  // Publishes nothing.
  const std::uint64_t offset = used.fetch_add((bytes / 64 + 1) * 64, std::memory_order_relaxed);
  return std::bit_cast<void*>(kFirst + offset % kFirst);
}

c10::DataPtr Allocate(PlacePtr place, std::size_t bytes) {
  const c10::Device device = place->device;
  return {NextAddress(bytes), new Remote{std::move(place)}, DeleteRemote, device};
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    return Allocate(PlaceOf(c10::DeviceType::PrivateUse1), bytes);
  }
  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the memory of a remote tensor is not in this process");
  }

  // torch.accelerator expects these. There is no cache, and Cluster.stats() has the figures.
  bool initialized() override { return false; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    return {};
  }
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex /*index*/) override {}
};

}  // namespace

Remote* Remote::Of(const at::Tensor& tensor) {
  if (!tensor.is_privateuseone() || !tensor.has_storage()) return nullptr;
  return tensor.storage()
      .unsafeGetStorageImpl()
      ->_mutable_data_ptr_no_checks()
      .cast_context<Remote>(DeleteRemote);
}

Remote& Remote::Checked(const at::Tensor& tensor) {
  Remote* remote = Of(tensor);
  TORCH_CHECK(remote != nullptr, "the tensor has no storage on a worker");
  return *remote;
}

void Remote::Hold(Handle handle) {
  static std::atomic<std::uint64_t> writes{0};  // Publishes nothing.
  if (recovers && contents) {
    earlier.push_back(contents);
    const auto good = [](const auto& it) { return it->handle.ready() && !Failed(it->handle); };
    const auto last = std::ranges::find_if(earlier.rbegin(), earlier.rend(), good);
    if (last != earlier.rend()) earlier.erase(earlier.begin(), std::prev(last.base()));
  }
  contents = std::make_shared<Contents>(Contents{std::move(handle)});
  age = writes.fetch_add(1, std::memory_order_relaxed);
  unloaded = false;
}

Handle Remote::At(const PlacePtr& target, Site site) const {
  if (target == place) return contents->handle;
  return target->cluster.Copy(contents->handle, target->options, site);
}

void Remote::HoldFrom(const PlacePtr& source, Handle handle, Site site) {
  Hold(source == place ? std::move(handle) : place->cluster.Copy(handle, place->options, site));
}

void Remote::Recover() {
  for (; !earlier.empty() && contents && Failed(contents->handle); earlier.pop_back())
    contents = earlier.back();
}

void Remote::PrepareRead() {
  Recover();
  if (!unloaded) return;
  Raise({Code::kFailedPrecondition,
         "a tensor that was built on the meta device has no values: use plait.torch.load"});
}

at::Tensor MakeTensor(PlacePtr place, const Layout& layout) {
  const std::size_t bytes = layout.Extent();
  return layout.View({c10::Storage::use_byte_size_t(), bytes, Allocate(std::move(place), bytes),
                      StorageAllocator(), true});
}

at::Tensor MakeTensor(PlacePtr place, const Layout& layout, Handle handle) {
  at::Tensor tensor = MakeTensor(std::move(place), layout);
  Remote::Of(tensor)->Hold(std::move(handle));
  return tensor;
}

c10::Allocator* StorageAllocator() {
  static auto* const allocator = new Allocator;
  return allocator;
}

void ResizeStorage(const c10::Storage& storage, std::size_t bytes) {
  if (bytes == 0) storage.data_ptr().cast_context<Remote>(DeleteRemote)->contents.reset();
  storage.set_nbytes(bytes);
}

void Reshape(const at::Tensor& tensor, const Layout& layout) {
  const std::size_t extent = layout.Extent();
  if (extent > tensor.storage().nbytes()) ResizeStorage(tensor.storage(), extent);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides, layout.offset);
}

bool Fills(const at::Tensor& tensor) {
  return tensor.storage_offset() == 0 && tensor.nbytes() == tensor.storage().nbytes() &&
         tensor.is_non_overlapping_and_dense();
}

}  // namespace plait::remote
