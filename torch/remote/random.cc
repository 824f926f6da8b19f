#include "random.h"

#include <ATen/CPUGeneratorImpl.h>

#include "python.h"

namespace plait::remote {
namespace {

struct Generator {
  std::mutex mutex;  // Guards the rest. Its holder may want the GIL.
  std::uint64_t seed = 0;
  at::Tensor state;  // Undefined until the seed is used.
};

Generator& TheGenerator() {
  static auto* const generator = new Generator;  // It may outlive static destructors.
  return *generator;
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

at::Tensor Drawing::state() const {
  constexpr std::uint64_t kFarApart = 0x9e3779b97f4a7c15;
  Generator& generator = TheGenerator();
  if (generator.state.defined() && Lost(generator.state)) {
    generator.seed += kFarApart;
    generator.state.reset();
  }
  if (!generator.state.defined()) {
    generator.state = at::detail::createCPUGenerator(generator.seed).get_state();
  }
  return generator.state;
}

Operand Drawing::StateAt(const PlacePtr& place, Site site) const {
  const at::Tensor now = state();
  const Remote* remote = Remote::Of(now);
  if (remote == nullptr) return aten::BytesOf(now.storage(), 0, now.nbytes());
  if (remote->place->owner == place->owner) return remote->At(place, site);
  return Wait(remote->contents->handle.Fetch());
}

void Drawing::Leave(const PlacePtr& place, Handle state) {
  Set(MakeTensor(place, Flat(TheGenerator().state.nbytes()), std::move(state)));
}

void Drawing::Set(at::Tensor state) { TheGenerator().state = std::move(state); }

void Drawing::Seed(std::uint64_t seed) {
  TheGenerator().seed = seed;
  Set({});
}

}  // namespace plait::remote
