// The kernel of the op "aten": it runs any of PyTorch's ops by name, through the boxed dispatcher.
// Nothing here knows of Python.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/DeviceGuard.h>

#include <mutex>
#include <shared_mutex>

#include "../gpu_cache.h"
#include "row_product.h"
#include "storages.h"

namespace plait::aten {
namespace {

std::string ToString(const Release& release) {
  return c10::str(release[0], ".", release[1], ".", release[2]);
}

c10::OperatorHandle Find(const c10::OperatorName& name) {
  TORCH_CHECK(name.name.starts_with("aten::"), "a worker runs only ATen's ops");
  const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
  TORCH_CHECK(op.has_value(), "there is no such op");
  for (const c10::Argument& argument : op->schema().arguments()) {
    TORCH_CHECK(argument.name() != "filename", "a worker refuses ops that reach the file system");
  }
  return *op;
}

// PyTorch's name for the device of a kernel. The op must have a kernel there.
c10::Device DeviceFor(const KernelContext& context, const c10::OperatorHandle& op) {
  if (context.accelerator() == nullptr) return c10::kCPU;
  const int index = context.accelerator()->cuda_index();
  TORCH_CHECK(index >= 0, "it has no kernel for ", context.device(), ", which is no CUDA device");
  TORCH_CHECK(at::hasCUDA(), "it has no kernel for ", context.device(),
              ": the worker's PyTorch was built without CUDA, or cannot use the driver");
  TORCH_CHECK(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CUDA), "it has no kernel for ",
              context.device());
  at::globalContext().lazyInitDevice(c10::kCUDA);
  ShareGpuCache();
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

// Some ops can only use the generator of the process, which so is lent to one device at a time.
void WithDefaultGenerator(c10::Device device, const std::function<void(at::Generator&)>& use) {
  static std::mutex lending;
  const std::lock_guard lock(lending);
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::shared_ptr<void> restore(nullptr, [generator, was = generator.get_state()](
                                                   void*) mutable { generator.set_state(was); });
  use(generator);
}

// The state is always that of the CPU's generator, from which a GPU's takes a seed for each op.
at::Tensor DrawOnGpu(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                     const at::Tensor& state, c10::Device device) {
  at::Generator source = at::detail::createCPUGenerator();
  source.set_state(state);
  WithDefaultGenerator(device, [&](at::Generator& generator) {
    generator.set_current_seed(source.get<at::CPUGeneratorImpl>()->random64());
    op.callBoxed(stack);
  });
  return source.get_state();
}

// Runs an op that draws random numbers, from `state`, and gives the state that it leaves.
at::Tensor Draw(const c10::OperatorHandle& op, torch::jit::Stack& stack, const at::Tensor& state) {
  const std::optional<int> own = op.schema().argumentIndexWithName("generator");
  if (own) {
    at::Generator generator = at::detail::createCPUGenerator();
    generator.set_state(state);
    stack[*own] = generator;
    op.callBoxed(stack);
    return generator.get_state();
  }
  at::Tensor left;
  WithDefaultGenerator(c10::kCPU, [&](at::Generator& generator) {
    generator.set_state(state);
    op.callBoxed(stack);
    left = generator.get_state();
  });
  return left;
}

// The default type decides that of an integer's square root, and is one for the whole process.
template <typename Work>
void WithDefaultType(c10::ScalarType type, const Work& work) {
  static std::shared_mutex mutex;
  if (const std::shared_lock lock(mutex); type == c10::get_default_dtype_as_scalartype()) {
    return work();
  }
  Reader::Require(c10::isFloatingType(type));
  const std::lock_guard lock(mutex);
  const std::shared_ptr<void> restore(
      nullptr, [was = c10::get_default_dtype()](void*) { c10::set_default_dtype(was); });
  c10::set_default_dtype(c10::scalarTypeToTypeMeta(type));
  work();
}

// Autocast for this thread, as a call's flags ask.
class Autocast {
 public:
  Autocast(c10::DeviceType device, std::uint8_t flags)
      : device_(device),
        was_(at::autocast::get_autocast_dtype(device)),
        keys_(c10::impl::tls_local_dispatch_key_set()) {
    const bool half = (flags & kCastsToHalf) != 0;
    const bool bfloat = (flags & kCastsToBFloat16) != 0;
    Reader::Require(!half || !bfloat);
    at::autocast::set_autocast_enabled(device, half || bfloat);
    at::autocast::set_autocast_dtype(device, half ? at::kHalf : at::kBFloat16);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() { at::autocast::set_autocast_dtype(device_, was_); }

 private:
  const c10::DeviceType device_;
  const c10::ScalarType was_;
  const c10::impl::ForceDispatchKeyGuard keys_;
};

class BoxedCall {
 public:
  BoxedCall(KernelContext& context, Reader& reader, const c10::OperatorName& name)
      : context_(context),
        reader_(reader),
        op_(Find(name)),
        device_(DeviceFor(context, op_)),
        flags_(reader.Get<std::uint8_t>()),
        storages_(context, device_, (flags_ & kDescribes) != 0 ? 1 : 0) {}

  void Run() {
    const c10::OptionalDeviceGuard guard(device_.is_cuda() ? std::optional(device_) : std::nullopt);
    ReadArguments();
    const bool describes = (flags_ & kDescribes) != 0;
    if (!describes) ReadForecast();
    const at::Tensor state = RunKernel();
    Writer description;
    describes ? Describe(description) : CheckWritten();
    // A client that could not tell how many results a list has learns it, and calls again.
    const auto outputs = *context_.attributes().Get<std::int64_t>("outputs");
    storages_.GiveWritten();
    if (state.defined()) storages_.Give(state, Layout::Of(state));
    const auto room = static_cast<std::size_t>(outputs - storages_.next_output());
    Reader::Require(describes || room == expected_.size());
    results_.resize(room);
    expected_.resize(room, {.sizes = {0}, .strides = {1}});
    if (!describes) CollectResults();
    stack_.clear();
    for (std::size_t i = 0; i < room; ++i) storages_.Give(std::move(results_[i]), expected_[i]);
    if (!describes) return;
    const std::string& text = description.bytes();
    const at::Tensor bytes = at::empty({static_cast<std::int64_t>(text.size())}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), text.data(), text.size());
    storages_.Give(0, bytes.storage(), text.size());
  }

 private:
  // Gives the generator's state, if it draws.
  at::Tensor RunKernel() {
    const Autocast autocast(device_.type(), flags_);
    if ((flags_ & kDraws) == 0) {
      const bool casts = (flags_ & (kCastsToHalf | kCastsToBFloat16)) != 0;
      if (casts || !TryRowProduct(op_.operator_name(), stack_)) op_.callBoxed(stack_);
      return {};
    }
    return device_.is_cuda() ? DrawOnGpu(op_, stack_, storages_.NextInput(), device_)
                             : Draw(op_, stack_, storages_.NextInput());
  }

  void ReadArguments() {
    if ((flags_ & kHasSlots) != 0) {
      Reader::Require(context_.inputs() > 0);
      slots_ = storages_.OnHost(context_.inputs() - 1);
      reader_.UseSlots({static_cast<const std::int64_t*>(slots_.const_data_ptr()),
                        slots_.nbytes() / sizeof(std::int64_t)});
    }
    storages_.Read(reader_);
    const auto& arguments = op_.schema().arguments();
    stack_.reserve(arguments.size());
    for (const c10::Argument& argument : arguments) {
      stack_.push_back(reader_.GetValue(argument.type(), [&](std::size_t index, const Layout& as) {
        return storages_.View(index, as);
      }));
      // Even where none is given, since a factory would then use the CPU.
      if (device_.is_cuda() && argument.name() == "device") stack_.back() = device_;
      if (argument.alias_info() == nullptr || !argument.alias_info()->isWrite()) continue;
      ForEachTensor(stack_.back(), [&](const at::Tensor& tensor) { written_.push_back(tensor); });
    }
  }

  // Visits what the op returns, but for what it was given to write to.
  template <typename Visit>
  void ForEachReturn(const Visit& visit) {
    for (std::size_t i = 0; const c10::Argument& declared : op_.schema().returns()) {
      if (declared.alias_info() == nullptr || !declared.alias_info()->isWrite()) visit(i);
      ++i;
    }
  }

  void ReadForecast() {
    for (std::size_t i = 0; i < written_.size(); ++i) after_.push_back(reader_.GetLayout());
    std::size_t bytes = 0;
    const auto expect = [&](Tag tag) {
      wanted_.push_back(tag == Tag::kTensor);
      if (tag != Tag::kTensor) return void(reader_.GetPlain(tag));
      reader_.Get<std::uint32_t>();
      bytes += expected_.emplace_back(reader_.GetLayout()).Extent();
    };
    ForEachReturn([&](std::size_t /*index*/) {
      const auto tag = reader_.Get<Tag>();
      if (tag != Tag::kList) return expect(tag);
      for (std::size_t left = reader_.GetCount(); left > 0; --left) expect(reader_.Get<Tag>());
    });
    if (const Status room = context_.CheckRoom(bytes); !room.ok()) throw Refused{room};
  }

  void CheckWritten() const {
    for (std::size_t i = 0; i < written_.size(); ++i) {
      TORCH_CHECK(Layout::Of(written_[i]).Matches(after_[i]), "it left a tensor of size ",
                  written_[i].sizes(), " laid out otherwise than PyTorch had foreseen");
    }
  }

  void CollectResults() {
    std::size_t seen = 0;
    std::size_t taken = 0;
    const auto take = [&](const c10::IValue& value) {
      TORCH_CHECK(seen < wanted_.size(), "it gave more results than PyTorch had foreseen");
      if (wanted_[seen++]) results_[taken++] = value.isNone() ? at::Tensor() : value.toTensor();
    };
    ForEachReturn([&](std::size_t index) {
      if (!stack_[index].isList()) return take(stack_[index]);
      for (const c10::IValue& element : stack_[index].toListRef()) take(element);
    });
    TORCH_CHECK(seen == wanted_.size(), "it gave fewer results than PyTorch had foreseen");
  }

  void Describe(Writer& description) {
    for (const at::Tensor& tensor : written_) description.PutLayout(Layout::Of(tensor));
    ForEachReturn([&](std::size_t index) {
      description.PutValue(stack_[index], [&](const at::Tensor& tensor) {
        results_.push_back(tensor);
        description.PutTensor(0, expected_.emplace_back(Layout::Packed(tensor)));
      });
    });
  }

  KernelContext& context_;
  Reader& reader_;
  const c10::OperatorHandle op_;
  const c10::Device device_;
  const std::uint8_t flags_;
  Storages storages_;
  at::Tensor slots_;
  torch::jit::Stack stack_;
  std::vector<at::Tensor> written_;
  std::vector<Layout> after_;         // Of those.
  c10::SmallVector<bool, 8> wanted_;  // For each result, whether it is a tensor to keep.
  c10::SmallVector<at::Tensor, 4> results_;
  c10::SmallVector<Layout, 2> expected_;  // Of those.
};

Status Run(KernelContext& context) {
  const Attribute* given = context.attributes().Find("call");
  const auto* text = given == nullptr ? nullptr : std::get_if<std::string>(given);
  c10::OperatorName name("aten", "");
  const auto failure = [&](Code code, std::string_view why) {
    return Status(code, c10::str(name, ": ", why));
  };
  try {
    Reader reader(text == nullptr ? std::string_view() : *text);
    if (const auto release = reader.Get<Release>(); release != kRelease) {
      return {Code::kMismatch,
              c10::str("the worker has PyTorch ", ToString(kRelease), " and the client ",
                       ToString(release), ": install the same release everywhere")};
    }
    name.name = reader.GetText();
    name.overload_name = reader.GetText();
    at::internal::lazy_init_num_threads();
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    WithDefaultType(reader.Get<c10::ScalarType>(), [&] { BoxedCall(context, reader, name).Run(); });
    return {};
  } catch (const Refused& refused) {
    return failure(refused.status.code(), refused.status.message());
  } catch (const c10::OutOfMemoryError& error) {
    return failure(Code::kResourceExhausted, error.what_without_backtrace());
  } catch (const c10::Error& error) {
    return failure(Code::kInvalidArgument, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return failure(Code::kInvalidArgument, error.what());
  }
}

}  // namespace
}  // namespace plait::aten

extern "C" {
// NOLINTNEXTLINE(readability-identifier-naming): the worker looks it up by this name.
__attribute__((visibility("default"))) auto* PlaitAtenV1 = &plait::aten::Run;
}
