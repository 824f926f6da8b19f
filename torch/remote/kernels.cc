#include "kernels.h"

#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <c10/core/DefaultDtype.h>
#include <torch/library.h>

#include <set>

#include "op.h"
#include "placement.h"
#include "transfer.h"

namespace plait::remote {
namespace {

using c10::DispatchKey;
using Stack = torch::jit::Stack;

// What PyTorch's own kernels do well on any device: they allocate, or want an input to be local.
const std::set<std::string_view> kLeftAlone = {"aten::_pack_padded_sequence", "aten::_pin_memory",
                                               "aten::_resize_output_",       "aten::empty_like",
                                               "aten::empty_permuted",        "aten::new_empty",
                                               "aten::new_empty_strided"};
// Made of other ops, but they check first that their tensors are on one device.
const std::set<std::string_view> kParticular = {"aten::gru", "aten::lstm", "aten::rnn_relu",
                                                "aten::rnn_tanh",
                                                "aten::scaled_dot_product_attention"};
// Made of other ops too, but it reads its input's memory itself.
constexpr std::string_view kReadsMemory = "aten::choose_qparams_optimized";

template <typename Body>
class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(const c10::OperatorHandle& op, Body body) : traits_(op), body_(std::move(body)) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    body_(op, traits_, *stack);
  }

 private:
  const Traits traits_;
  const Body body_;
};

template <typename Body>
void Register(const c10::OperatorHandle& op, DispatchKey key, Body body) {
  static auto* const kept = new std::vector<c10::RegistrationHandleRAII>;
  kept->push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), key,
      c10::KernelFunction::makeFromBoxedFunctor(
          std::make_unique<Kernel<Body>>(op, std::move(body))),
      std::nullopt, nullptr, "plait"));
}

// Gathers the inputs, and goes on to the kernel that would have run.
auto Gathering(DispatchKey next) {
  return [next](const c10::OperatorHandle& op, const Traits& traits, Stack& stack) {
    if (next != DispatchKey::Autograd || c10::GradMode::is_enabled()) {
      GatherInputs(traits, std::span(stack).last(op.schema().arguments().size()));
    }
    op.callBoxedForDispatchKey(next, stack);
  };
}

bool TakesSeveralTensors(const c10::FunctionSchema& schema) {
  int count = 0;
  for (const c10::Argument& argument : schema.arguments()) {
    const std::string type = argument.type()->str();
    if (type.starts_with("Tensor")) count += type.find('[') == std::string::npos ? 1 : 2;
  }
  return count > 1;
}

void RegisterOp(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (kParticular.contains(name)) {
    for (const DispatchKey key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}) {
      Register(op, key, Gathering(DispatchKey::CompositeImplicitAutograd));
    }
    return;
  }
  const bool on_cpu = op.hasKernelForDispatchKey(DispatchKey::CPU);
  const bool on_all =
      op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
      op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
  if ((!on_cpu && !on_all && name != kReadsMemory) || kLeftAlone.contains(name)) return;
  if (Traits(op).local) {
    if (!on_cpu) return;
    return Register(op, DispatchKey::PrivateUse1, [](auto& own, auto& /*traits*/, Stack& stack) {
      own.callBoxedForDispatchKey(DispatchKey::CPU, stack);
    });
  }
  Register(op, DispatchKey::PrivateUse1, &RunOp);
  if (op.hasKernelForDispatchKey(DispatchKey::Autograd) && TakesSeveralTensors(op.schema())) {
    Register(op, DispatchKey::AutogradPrivateUse1, Gathering(DispatchKey::Autograd));
  }
}

// The fused kernel is the CPU's own.
std::int64_t ChooseAttention(const at::Tensor& query, const at::Tensor& key,
                             const at::Tensor& value, const std::optional<at::Tensor>& mask,
                             double dropout, bool causal, std::optional<double> scale,
                             bool grouped) {
  if (PlaceOf(query.device())->IsGpu()) {
    return static_cast<std::int64_t>(at::SDPBackend::math);
  }
  return at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale,
                                           grouped);
}

Layout Dense(c10::IntArrayRef sizes, c10::ScalarType dtype,
             std::optional<c10::MemoryFormat> format) {
  return Layout::Of(at::detail::empty_meta(sizes, dtype, format));
}

at::Tensor Empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<c10::MemoryFormat> format) {
  return MakeTensor(PlaceOf(device.value()), Dense(sizes, c10::dtype_or_default(dtype), format));
}

at::Tensor EmptyStrided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                        std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> /*layout*/,
                        std::optional<c10::Device> device, std::optional<bool> /*pinned*/) {
  return MakeTensor(PlaceOf(device.value()), Layout::Of(at::detail::empty_strided_meta(
                                                 sizes, strides, c10::dtype_or_default(dtype))));
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the dispatcher fixes the signature.
const at::Tensor& Resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         std::optional<c10::MemoryFormat> format) {
  if (self.sizes() == sizes && !format) return self;
  Layout layout = Dense(sizes, self.scalar_type(), format);
  layout.offset = self.storage_offset();
  Reshape(self, layout);
  return self;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher fixes the signature.
at::Tensor& SetView(at::Tensor& self, c10::Storage storage, std::int64_t offset,
                    c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  TORCH_CHECK(self.device() == storage.device(), "a tensor on ", self.device(),
              " cannot be set to a storage on ", storage.device());
  TORCH_CHECK(offset >= 0, "a storage offset cannot be negative");
  Layout layout =
      strides.empty()
          ? Dense(sizes, self.scalar_type(), {})
          : Layout::Of(at::detail::empty_strided_meta(sizes, strides, self.scalar_type()));
  layout.offset = offset;
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  Reshape(self, layout);
  return self;
}

at::Tensor& SetStorage(at::Tensor& self, c10::Storage storage) {
  const auto count = static_cast<std::int64_t>(storage.nbytes() / self.itemsize());
  return SetView(self, std::move(storage), 0, {count}, {});
}

at::Tensor& SetEmpty(at::Tensor& self) {
  return SetStorage(self, MakeTensor(Remote::Of(self)->place, Flat(0)).storage());
}

at::Tensor& CopyInto(at::Tensor& self, const at::Tensor& source, bool /*non_blocking*/) {
  Copy(self, source);
  return self;
}

// (self, dtype, layout, device, pin_memory, non_blocking, memory_format)
void ToCopy(const c10::OperatorHandle& op, const Traits& traits, Stack& stack) {
  const std::span<c10::IValue> arguments = std::span(stack).last(7);
  const at::Tensor source = arguments[0].toTensor();
  const c10::Device device = arguments[3].toOptional<c10::Device>().value_or(source.device());
  if (device == source.device()) return RunOp(op, traits, stack);
  const auto dtype = arguments[1].toOptional<c10::ScalarType>().value_or(source.scalar_type());
  const auto format = arguments[6].toOptional<c10::MemoryFormat>();
  TORCH_CHECK(arguments[2].toOptional<c10::Layout>().value_or(c10::kStrided) == c10::kStrided,
              "a remote tensor cannot be sparse");
  const at::Tensor copy = CopyTo(source, device);
  torch::jit::drop(stack, arguments.size());
  stack.emplace_back(copy.to(dtype, false, false, format));
}

// The CPU's kernel is made of other ops, of which one puts the sparse gradient together.
void BagGradient(const c10::OperatorHandle& op, const Traits& traits, Stack& stack) {
  const std::span<c10::IValue> arguments = std::span(stack).last(op.schema().arguments().size());
  if (!arguments[*op.schema().argumentIndexWithName("sparse")].toBool())
    return RunOp(op, traits, stack);
  GatherInputs(traits, arguments);
  op.callBoxedForDispatchKey(DispatchKey::CPU, stack);
}

// Whether `a.data = b` is allowed. That keeps a parameter the same object when it moves.
bool MayBecome(const at::Tensor& a, const at::Tensor& b) {
  if (!a.is_privateuseone() && !b.is_privateuseone()) {
    return a.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(b.key_set());
  }
  const auto plain = [](const at::Tensor& it) {
    return it.layout() == at::kStrided && !it.is_quantized() && !it.is_nested() &&
           !it.unsafeGetTensorImpl()->is_python_dispatch();
  };
  return plain(a) && plain(b);
}

// What is registered with it stays for good.
torch::Library& Library(const char* space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void Refuse(const c10::OperatorHandle& op, Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(),
                              " cannot be used on remote tensors: a worker runs only those of "
                              "ATen's ops that have a kernel for the CPU");
}

}  // namespace

void RegisterKernels() {
  torch::Library& own = Library("aten", DispatchKey::PrivateUse1);
  own.impl("empty.memory_format", Empty);
  own.impl("empty_strided", EmptyStrided);
  own.impl("resize_", Resize);
  own.impl("set_", SetEmpty);
  own.impl("set_.source_Storage", SetStorage);
  own.impl("set_.source_Storage_storage_offset", SetView);
  own.impl("copy_", CopyInto);
  own.impl("_has_compatible_shallow_copy_type", MayBecome);
  Library("aten", DispatchKey::Meta).impl("_has_compatible_shallow_copy_type", MayBecome);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  Register(dispatcher.findSchemaOrThrow("aten::_to_copy", ""), DispatchKey::PrivateUse1, &ToCopy);
  Register(dispatcher.findSchemaOrThrow("aten::_embedding_bag_backward", ""),
           DispatchKey::PrivateUse1, &BagGradient);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && !op->hasKernelForDispatchKey(DispatchKey::PrivateUse1)) RegisterOp(*op);
  }
  Library("_", DispatchKey::PrivateUse1)
      .fallback(torch::CppFunction::makeFromBoxedFunction<Refuse>());
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(ChooseAttention);
}

}  // namespace plait::remote
