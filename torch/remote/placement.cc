#include "placement.h"

#include <algorithm>

#include "forecast.h"

namespace plait::remote {

PlacePtr ChoosePlace(const Traits& traits, std::span<const c10::IValue> arguments) {
  struct Claim {
    auto rank() const { return std::tie(written, weights, bytes, age); }

    const PlacePtr* place;
    std::size_t written = 0;
    std::size_t weights = 0;
    std::size_t bytes = 0;
    std::uint64_t age = 0;
  };
  c10::SmallVector<Claim, 2> claims;
  bool writes_here = false;
  for (int index = 0; const c10::IValue& value : arguments) {
    const bool written = std::ranges::count(traits.writes, index++) > 0;
    aten::ForEachTensor(value, [&](const at::Tensor& tensor) {
      const Remote* remote = Remote::Of(tensor);
      writes_here |= written && remote == nullptr;
      if (remote == nullptr) return;
      auto* claim =
          std::ranges::find_if(claims, [&](auto& it) { return *it.place == remote->place; });
      if (claim == claims.end()) claim = &claims.emplace_back(Claim{&remote->place});
      const std::size_t bytes = std::min(tensor.nbytes(), tensor.storage().nbytes()) + 1;
      claim->written += written ? bytes : 0;
      claim->weights += remote->anchored ? bytes : 0;
      claim->bytes += bytes;
      claim->age = std::max(claim->age, remote->age);
    });
  }
  if (writes_here) return nullptr;
  const auto* best = std::ranges::max_element(claims, {}, &Claim::rank);
  const PlacePtr* chosen = best == claims.end() ? nullptr : best->place;
  if (traits.device >= 0 && arguments[traits.device].isDevice()) {
    const c10::Device named = arguments[traits.device].toDevice();
    if (!named.is_privateuseone()) return nullptr;
    if (chosen == nullptr || (*chosen)->device != named) return PlaceOf(named);
  }
  return chosen == nullptr ? nullptr : *chosen;
}

void GatherInputs(const Traits& traits, std::span<c10::IValue> arguments) {
  std::optional<c10::Device> first;
  bool scattered = false;
  bool ours = true;
  // PyTorch lets a local number take part in an op on any device.
  const auto stays = [](const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.dim() == 0 && !tensor.requires_grad();
  };
  for (const c10::IValue& value : arguments) {
    aten::ForEachTensor(value, [&](const at::Tensor& tensor) {
      if (stays(tensor)) return;
      scattered |= first && *first != tensor.device();
      first = tensor.device();
      ours &= tensor.is_cpu() || Remote::Of(tensor) != nullptr;
    });
  }
  if (!scattered || !ours) return;
  const PlacePtr place = ChoosePlace(traits, arguments);
  const c10::Device device = place ? place->device : c10::kCPU;
  for (int index = 0; c10::IValue & value : arguments) {
    const int own = index++;
    if (own == traits.lengths ||
        std::ranges::count(traits.writes, own) + std::ranges::count(traits.hidden_writes, own) >
            0) {
      continue;
    }
    value = MapTensors(value, [&](const at::Tensor& it) { return stays(it) ? it : it.to(device); });
  }
}

}  // namespace plait::remote
