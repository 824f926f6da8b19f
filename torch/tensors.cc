#include "tensors.h"

#include <ATen/core/grad_mode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include "errors.h"
#include "gpu_cache.h"
#include "release.h"

namespace plait::c10d_adapter {
namespace {

DType TypeOf(at::ScalarType type) {
  switch (type) {
    case at::kBool:
      return DType::kBool;
    case at::kChar:
      return DType::kInt8;
    case at::kShort:
      return DType::kInt16;
    case at::kInt:
      return DType::kInt32;
    case at::kLong:
      return DType::kInt64;
    case at::kByte:
      return DType::kUInt8;
    case at::kUInt16:
      return DType::kUInt16;
    case at::kUInt32:
      return DType::kUInt32;
    case at::kUInt64:
      return DType::kUInt64;
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    case at::kDouble:
      return DType::kFloat64;
    case at::kComplexFloat:
      return DType::kComplex64;
    case at::kComplexDouble:
      return DType::kComplex128;
    default:
      return DType::kBytes;
  }
}

void* CurrentCudaStream(c10::Device device) {
#if PLAIT_TORCH_SINCE(2, 11)
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device).native_handle();
#else
  // It is in PyTorch's stable C interface, which only the builds with CUDA have.
  static const auto ask = reinterpret_cast<std::int32_t (*)(std::int32_t, void**)>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  void* stream = nullptr;
  if (ask == nullptr || ask(device.index(), &stream) != 0)
    ThrowInvalid(c10::str("PyTorch does not tell the current stream of ", device));
  return stream;
#endif
}

}  // namespace

void ThrowInvalid(std::string message) {
  throw StatusError({Code::kInvalidArgument, std::move(message)});
}

Tensor View(const at::Tensor& tensor, bool keep) {
  if ((!tensor.is_cpu() && !tensor.is_cuda()) || tensor.layout() != at::kStrided ||
      tensor.is_nested()) {
    ThrowInvalid(c10::str("expected a dense tensor on the CPU or on CUDA, but got a ",
                          tensor.layout(), " one on ", tensor.device()));
  }
  if (tensor.is_conj() || tensor.is_neg()) {
    ThrowInvalid("the tensor is a lazy view: call resolve_conj() or resolve_neg() first");
  }
  const DType dtype = TypeOf(tensor.scalar_type());
  const std::int64_t item_bytes = tensor.element_size();
  Dims shape(std::span(tensor.sizes().data(), tensor.sizes().size()));
  Dims strides;
  if (!tensor.is_contiguous()) {
    for (const std::int64_t stride : tensor.strides()) strides.push_back(stride * item_bytes);
  }
  if (dtype == DType::kBytes) {
    shape.push_back(item_bytes);
    if (!strides.empty()) strides.push_back(1);
  }
  // The storage, not the tensor, whose data the program may replace while the call runs.
  Tensor view(tensor.data_ptr(), dtype, std::move(shape), std::move(strides),
              keep ? std::make_shared<c10::Storage>(tensor.storage()) : nullptr);
  if (dtype == DType::kBytes) view.set_type_name(c10::toString(tensor.scalar_type()));
  if (tensor.is_cuda()) {
    const Result<Accelerator*> gpu = OpenGpu(tensor.get_device());
    if (!gpu.ok()) ThrowInvalid(std::string(gpu.status().message()));
    ShareGpuCache();
    view.set_accelerator(*gpu, CurrentCudaStream(tensor.device()));
  }
  return view;
}

ReduceOp Convert(const c10d::ReduceOp& op) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
    case c10d::ReduceOp::PREMUL_SUM:
      return ReduceOp::kSum;
    case c10d::ReduceOp::AVG:
      return ReduceOp::kMean;
    case c10d::ReduceOp::PRODUCT:
      return ReduceOp::kProd;
    case c10d::ReduceOp::MIN:
      return ReduceOp::kMin;
    case c10d::ReduceOp::MAX:
      return ReduceOp::kMax;
    case c10d::ReduceOp::BAND:
      return ReduceOp::kBitAnd;
    case c10d::ReduceOp::BOR:
      return ReduceOp::kBitOr;
    case c10d::ReduceOp::BXOR:
      return ReduceOp::kBitXor;
    default:
      ThrowInvalid(
          "the operator must be SUM, PREMUL_SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR or BXOR");
  }
}

void Scale(at::Tensor& tensor, const c10d::ReduceOp& op) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return;
  const auto* given = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (given == nullptr) ThrowInvalid("PREMUL_SUM needs a factor");
  if (!tensor.is_floating_point() && !tensor.is_complex())
    ThrowInvalid(c10::str("PREMUL_SUM cannot scale a tensor of ", tensor.scalar_type()));
  const at::NoGradGuard untracked;
  given->tensor_factor.defined() ? tensor.mul_(given->tensor_factor.reshape({}))
                                 : tensor.mul_(given->double_factor);
}

at::Tensor Scaled(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return tensor;
  at::Tensor copy = tensor.detach().clone();
  Scale(copy, op);
  return copy;
}

}  // namespace plait::c10d_adapter
