// What an op will give, found without running it. That is what lets ops stream.
#pragma once

#include <memory>
#include <span>

#include "storage.h"
#include "traits.h"

namespace plait::remote {

struct Forecast {
  std::string outcome;          // As a worker would describe it.
  std::vector<Layout> written;  // What becomes of the tensors that the op declares it writes.
  std::vector<Layout> results;
};

// Null if only running it will tell: the results depend on values, or the arguments are wrong.
// PyTorch's fake tensors are asked once for each op and set of shapes.
std::shared_ptr<const Forecast> Foresee(const c10::OperatorHandle& op, const Traits& traits,
                                        std::span<const c10::IValue> arguments);

// A Python number that was given where the op takes a tensor.
inline bool IsNumber(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() && tensor.is_cpu();
}

// The value with each tensor that is defined replaced.
template <typename Change>
c10::IValue MapTensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef())
    changed.push_back(MapTensors(element, change));
  return changed;
}

}  // namespace plait::remote
