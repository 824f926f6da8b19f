#include "places.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "plait/mutex.h"
#include "python.h"
#include "storage.h"

namespace plait::remote {
namespace {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

struct Table {
  internal::Mutex mutex;
  std::array<PlacePtr, kMostPlaces> places PLAIT_GUARDED_BY(mutex);
  std::atomic<int> count{0};  // Above every index that there has been. Publishes nothing.
};

Table& TheTable() {
  static auto* const table = new Table;  // Tensors may outlive static destructors.
  return *table;
}

thread_local c10::DeviceIndex current_index = 0;

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_index, device.index())};
  }
  c10::Device getDevice() const override { return {kType, current_index}; }
  void setDevice(c10::Device device) const override { current_index = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_index = device.index();
  }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(TheTable().count.load(std::memory_order_relaxed));
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronizeDevice(stream.device_index());
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    Wait(PlaceOf({kType, index})->cluster.Sync());
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  // Or libraries would pick it by themselves, as they do a GPU.
  bool isAvailable() const override { return false; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::createCPUGenerator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    ResizeStorage(storage, bytes);
  }
};

}  // namespace

void SetPlace(int index, PlacePtr place) {
  Table& table = TheTable();
  const internal::MutexLock lock(table.mutex);
  std::swap(table.places.at(index), place);
  table.count.store(std::max(table.count.load(), index + 1), std::memory_order_relaxed);
}

PlacePtr PlaceOf(c10::Device device) {
  const int index = static_cast<std::uint8_t>(device.has_index() ? device.index() : current_index);
  Table& table = TheTable();
  {
    const internal::MutexLock lock(table.mutex);
    if (index < kMostPlaces && table.places[index]) return table.places[index];
    // A new sparse tensor begins with empty parts on whatever device is current.
    for (const PlacePtr& place : table.places) {
      if (place && !device.has_index()) return place;
    }
  }
  Raise({Code::kFailedPrecondition,
         c10::str("plait:", index,
                  " is no device of an open cluster: plait.torch.device gives one")});
}

void RegisterDevice() {
  const c10::impl::DeviceGuardImplRegistrar registrar(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kType, StorageAllocator());
}

}  // namespace plait::remote
