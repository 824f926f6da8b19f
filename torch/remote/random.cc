#include "random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <unistd.h>

#include "python.h"
#include "traits.h"

namespace plait::remote {
namespace {

struct Generator {
  internal::Mutex mutex;  // Its holder may want the GIL.
  at::Tensor state PLAIT_GUARDED_BY(mutex);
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

void SetLocalState(const at::Tensor& state) {
  at::Generator local = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(local.mutex());
  local.set_state(state);
}

// It runs just before the CPU's own kernel.
class LocalDraw final : public c10::OperatorKernel {
 public:
  explicit LocalDraw(const c10::OperatorHandle& op)
      : traits_(op), any_integer_(op.operator_name() == c10::OperatorName("aten::random_", "")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    keys = keys &
           c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    const auto arguments = std::span(*stack).last(op.schema().arguments().size());
    if (keys.highestPriorityTypeId() == c10::DispatchKey::CPU &&
        (LocalDrawsWait() || IsSeed(arguments[0]))) {
      const bool own = traits_.generator >= 0 && IsOwnGenerator(arguments[traits_.generator]);
      if (!own && traits_.Active(arguments.data())) Drawing().HandBack();
    }
    op.redispatchBoxed(keys, stack);
  }

 private:
  // As a data loader draws for each epoch. That is rare, and decides all that the loader does.
  bool IsSeed(const c10::IValue& target) const {
    return any_integer_ && target.toTensor().dim() == 0 &&
           target.toTensor().scalar_type() == at::kLong && getpid() == pid_;
  }

  const Traits traits_;
  const bool any_integer_;
  const pid_t pid_ = getpid();  // A forked child cannot reach the workers.
};

}  // namespace

Drawing::Drawing() {
  const python::WithoutGil released;
  lock_ = std::unique_lock(TheGenerator().mutex);
}

// The lock is a member, which the analysis cannot follow.
at::Tensor& Drawing::state() const PLAIT_UNCHECKED { return TheGenerator().state; }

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

void Drawing::HandBack() const {
  at::Tensor& now = state();
  if (!now.defined()) return;
  if (const Remote* remote = Remote::Of(now)) {
    const auto fetched = remote->contents->handle.Fetch();
    Await(fetched);
    if (auto bytes = fetched.Wait(); bytes.ok()) {
      SetLocalState(at::from_blob(bytes->data(), {now.numel()}, at::kByte));
    }
  } else {
    SetLocalState(now);
  }
  now = at::Tensor();
}

bool& LocalDrawsWait() {
  thread_local bool wait = false;
  return wait;
}

void RegisterLocalDraws() {
  static auto* const kept = new std::vector<c10::RegistrationHandleRAII>;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || !op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
        op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect) || !Traits(*op).draws) {
      continue;
    }
    kept->push_back(dispatcher.registerImpl(
        name, c10::DispatchKey::BackendSelect,
        c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<LocalDraw>(*op)), std::nullopt,
        nullptr, "plait"));
  }
}

bool IsOwnGenerator(const c10::IValue& argument) {
  return argument.isGenerator() && argument.toGenerator() != at::detail::getDefaultCPUGenerator();
}

}  // namespace plait::remote
