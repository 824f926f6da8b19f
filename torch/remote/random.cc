#include "random.h"

#include <ATen/CPUGeneratorImpl.h>

#include "python.h"

namespace plait::remote {
namespace {

struct Generator {
  std::mutex mutex;  // Guards `state`. Its holder may want the GIL.
  at::Tensor state;
};

Generator& TheGenerator() {
  static auto* const generator = new Generator;  // It may outlive static destructors.
  return *generator;
}

at::Tensor TakeOverLocalState() {
  at::Generator local = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(local.mutex());
  at::Tensor state = local.get_state();
  auto* own = local.get<at::CPUGeneratorImpl>();
  at::mt19937 engine(own->random64());
  at::mt19937_data_pod data = engine.data();
  data.seed_ = own->current_seed();  // What torch.initial_seed() gives.
  engine.set_data(data);
  own->set_engine(engine);
  own->set_next_float_normal_sample({});
  own->set_next_double_normal_sample({});
  return state;
}

bool Lost(const at::Tensor& state) {
  const Remote* remote = Remote::Of(state);
  return remote != nullptr && Failed(remote->contents->handle);
}

}  // namespace

Drawing::Drawing() {
  const python::WithoutGil released;
  lock_ = std::unique_lock(TheGenerator().mutex);
}

at::Tensor& Drawing::state() const { return TheGenerator().state; }

Operand Drawing::StateAt(const PlacePtr& place, Site site) const {
  at::Tensor& now = state();
  if (!now.defined() || Lost(now)) now = TakeOverLocalState();
  const Remote* remote = Remote::Of(now);
  if (remote == nullptr) return aten::BytesOf(now.storage(), 0, now.nbytes());
  if (remote->place->owner == place->owner) return remote->At(place, site);
  return Wait(remote->contents->handle.Fetch());
}

void Drawing::Leave(const PlacePtr& place, Handle left) const {
  state() = MakeTensor(place, Flat(state().nbytes()), std::move(left));
}

}  // namespace plait::remote
