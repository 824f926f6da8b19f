#include "forecast.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>
#include <pybind11/pybind11.h>

#include <unordered_map>

#include "plait/mutex.h"

namespace plait::remote {
namespace {

constexpr std::size_t kMostForecasts = 1 << 16;

// Numbers whose values do not matter stand for their kind, or each step of an optimiser would be
// new. An integer can be out of a type's range, which the worker then reports.
std::string KeyOf(const c10::OperatorHandle& op, const Traits& traits,
                  std::span<const c10::IValue> arguments) {
  aten::Writer key;
  key.Put(&op.schema()).Put(c10::get_default_dtype_as_scalartype());
  for (const c10::IValue& value : arguments) {
    if (traits.ignores_numbers && (value.isDouble() || value.isList()) && !value.isTensorList()) {
      const auto numbers = value.isList() ? value.toListRef() : c10::ArrayRef(value);
      if (std::ranges::all_of(numbers, &c10::IValue::isDouble)) {
        key.Put(aten::Tag::kRealSlot).PutCount(numbers.size());
        continue;
      }
    }
    key.PutValue(value, [&](const at::Tensor& tensor) {
      Layout layout = Layout::Of(tensor);
      layout.offset = 0;
      key.PutTensor(IsNumber(tensor) ? 1 : 0, layout);
    });
  }
  return std::move(key.bytes());
}

// Under PyTorch's fake mode.
std::shared_ptr<const Forecast> Rehearse(const c10::OperatorHandle& op, const Traits& traits,
                                         std::span<const c10::IValue> arguments) {
  torch::jit::Stack stack;
  for (const c10::IValue& value : arguments) {
    stack.push_back(MapTensors(value, [](const at::Tensor& tensor) {
      if (IsNumber(tensor)) return tensor;
      return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    }));
    if (value.isDevice()) stack.back() = c10::Device(c10::kCPU);
    if (value.isGenerator()) stack.back() = {};
  }
  const torch::jit::Stack given = stack;
  op.callBoxed(stack);

  auto forecast = std::make_shared<Forecast>();
  for (const int index : traits.writes) {
    aten::ForEachTensor(given[index], [&](const at::Tensor& tensor) {
      forecast->written.push_back(Layout::Of(tensor));
    });
  }
  aten::Writer outcome;
  for (std::size_t i = 0; i < stack.size(); ++i) {
    if (traits.aliases[i] >= 0) continue;
    if (!stack[i].isTensor() && !stack[i].isTensorList() && !stack[i].isNone()) return nullptr;
    outcome.PutValue(stack[i], [&](const at::Tensor& tensor) {
      outcome.PutTensor(0, forecast->results.emplace_back(Layout::Packed(tensor)));
    });
  }
  forecast->outcome = std::move(outcome.bytes());
  return forecast;
}

}  // namespace

std::shared_ptr<const Forecast> Foresee(const c10::OperatorHandle& op, const Traits& traits,
                                        std::span<const c10::IValue> arguments) {
  struct Known {
    internal::Mutex mutex;
    std::unordered_map<std::string, std::shared_ptr<const Forecast>> by_key PLAIT_GUARDED_BY(mutex);
  };
  static auto* const known = new Known;
  std::string key = KeyOf(op, traits, arguments);
  {
    const internal::MutexLock lock(known->mutex);
    if (const auto entry = known->by_key.find(key); entry != known->by_key.end())
      return entry->second;
  }
  std::shared_ptr<const Forecast> forecast;
  {
    const c10::InferenceMode ordinary(false);
    const c10::AutoGradMode no_grad(false);
    const c10::impl::ForceDispatchKeyGuard afresh(c10::default_included_set,
                                                  c10::default_excluded_set);
    const pybind11::gil_scoped_acquire gil;
    pybind11::module_::import("plait.torch._device").attr("rehearse")(pybind11::cpp_function([&] {
      forecast = Rehearse(op, traits, arguments);
    }));
  }
  if (!forecast && traits.ignores_numbers) return nullptr;  // One of those may have been at fault.
  const internal::MutexLock lock(known->mutex);
  if (known->by_key.size() == kMostForecasts) known->by_key.clear();
  known->by_key.emplace(std::move(key), forecast);
  return forecast;
}

}  // namespace plait::remote
