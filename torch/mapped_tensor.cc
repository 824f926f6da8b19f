#include "mapped_tensor.h"

#include <ATen/EmptyTensor.h>

#include "errors.h"
#include "plait/tensor.h"

namespace plait::c10d_adapter {
namespace {

class MappedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    const Result<Tensor> memory = Tensor::Empty(DType::kUInt8, {static_cast<std::int64_t>(bytes)});
    if (!memory.ok()) throw StatusError(memory.status());
    return {memory->data(), new Tensor(*memory),
            [](void* owner) { delete static_cast<Tensor*>(owner); }, c10::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

at::Tensor MappedTensor(std::int64_t size, at::ScalarType type) {
  static auto* const allocator = new MappedAllocator;  // Tensors may outlive static destructors.
  return at::detail::empty_generic({size}, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   type, std::nullopt);
}

}  // namespace plait::c10d_adapter
