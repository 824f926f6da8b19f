// Functions of one operand, and softmax.

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/dispatch.h"
#include "kernels/invocation.h"
#include "kernels/rules.h"

namespace plait::kernels {
namespace {

template <typename T>
using Array = Eigen::Map<Eigen::Array<T, Eigen::Dynamic, 1>>;

template <typename T>
Array<T> ArrayOf(const Tensor& tensor) {
  return {Data<T>(tensor), static_cast<Eigen::Index>(tensor.count())};
}

// A function of reals. Integers become the smallest real type that holds them.
struct Real {
  template <typename T>
  static constexpr bool kTakes = std::is_floating_point_v<T>;
  static DType Output(DType dtype) {
    if (IsComplex(dtype)) return DType::kBytes;
    return IsExact(dtype) ? Promote(dtype, DType::kFloat16) : dtype;
  }
};

// One that keeps the type.
struct Signed {
  template <typename T>
  static constexpr bool kTakes = !kIsComplex<T>;
  static DType Output(DType dtype) { return IsComplex(dtype) ? DType::kBytes : dtype; }
};

struct Negative {
  template <typename T>
  static constexpr bool kTakes = true;
  static DType Output(DType dtype) { return dtype == DType::kBool ? DType::kBytes : dtype; }
  template <typename T>
  static T Of(T x) {
    return static_cast<T>(-Wrapping<T>(x));
  }
};

struct Abs : Signed {
  template <typename T>
  static T Of(T x) {
    if constexpr (std::is_floating_point_v<T>) return std::abs(x);
    return x > 0 ? x : Negative::Of(x);
  }
};

struct Relu : Signed {
  template <typename T>
  static T Of(T x) {
    return x <= 0 ? T{} : x;
  }
};

struct LogicalNot {
  template <typename T>
  static constexpr bool kTakes = std::is_same_v<T, std::uint8_t>;
  static DType Output(DType /*any*/) { return DType::kBool; }
  static std::uint8_t Of(std::uint8_t x) { return x == 0 ? 1 : 0; }
};

struct Log : Real {
  template <typename T>
  static T Of(T x) {
    return std::log(x);
  }
};

struct Gelu : Real {
  template <typename T>
  static T Of(T x) {
    return x * std::erfc(-x / std::numbers::sqrt2_v<T>) / 2;
  }
};

// These take a whole array.

struct Sqrt : Real {
  template <typename T>
  static void OfAll(const Array<T>& x, Array<T>& out) {
    out = x.sqrt();
  }
};

struct Tanh : Real {
  template <typename T>
  static void OfAll(const Array<T>& x, Array<T>& out) {
    out = x.tanh();
  }
};

struct Exp : Real {
  template <typename T>
  static void OfAll(const Array<T>& x, Array<T>& out) {
    constexpr T kNormal = sizeof(T) == 4 ? 87 : 708;
    // Eigen's is quick, but does not underflow and overflow where it should.
    if ((x.abs() < kNormal).all()) {
      out = x.exp();
    } else {
      out = x.unaryExpr([](T power) { return std::exp(power); });
    }
  }
};

struct Sigmoid : Real {
  template <typename T>
  static void OfAll(const Array<T>& x, Array<T>& out) {
    out = -x;
    Exp::OfAll(out, out);
    out = (out + T{1}).inverse();
  }
};

template <typename Function>
Result<Spec> InferUnary(Specs inputs, const Attributes& /*none*/) {
  const DType dtype = Function::Output(inputs[0].dtype);
  if (dtype == DType::kBytes) return Unsupported(inputs[0].dtype);
  return Spec{dtype, inputs[0].shape};
}

Status RunUnary(Invocation& call, DType dtype, void (*apply)(const Tensor&, const Tensor&)) {
  const Tensor& input = call.input(0);
  if (dtype == DType::kBytes) return Unsupported(input.dtype());
  Value converted;
  if (input.dtype() != Working(dtype)) {
    PLAIT_TRY(converted, call.Convert(call.value(0), Working(dtype)));
  }
  Value& x = converted ? converted : call.value(0);
  PLAIT_TRY(Value out, call.Reuse({&x, 1}, Working(dtype), input.shape()));
  apply(*x, *out);
  return call.Yield(std::move(out), dtype);
}

template <typename Function, typename T>
void ApplyAs(const Tensor& x, const Tensor& out) {
  if constexpr (!Function::template kTakes<T>) {
    return;
  } else if constexpr (requires(T element) { Function::Of(element); }) {
    std::ranges::transform(x.elements<T>(), Data<T>(out), [](T in) { return Function::Of(in); });
  } else {
    Array<T> result = ArrayOf<T>(out);
    Function::OfAll(ArrayOf<T>(x), result);
  }
}

template <typename Function>
void Apply(const Tensor& x, const Tensor& out) {
  WithType(x.dtype(), [&]<typename T>(T /*zero*/) { ApplyAs<Function, T>(x, out); });
}

template <typename Function>
Op UnaryOp(const char* name) {
  return MakeOp(name, 1, InferUnary<Function>, [](Invocation& call) {
    return RunUnary(call, Function::Output(call.input(0).dtype()), Apply<Function>);
  });
}

Result<std::size_t> SoftmaxAxis(const Attributes& attributes, const Dims& shape) {
  PLAIT_TRY(const std::int64_t axis, attributes.Get<std::int64_t>("axis", -1));
  return Axis(axis, shape);
}

Result<Spec> InferSoftmax(Specs inputs, const Attributes& attributes) {
  if (inputs[0].shape) PLAIT_RETURN_IF_ERROR(SoftmaxAxis(attributes, *inputs[0].shape).status());
  return InferUnary<Real>(inputs, attributes);
}

template <typename T>
void SoftmaxAlong(std::size_t axis, const Tensor& x, const Tensor& out) {
  using Lane = Eigen::Map<Eigen::Array<T, Eigen::Dynamic, 1>, 0, Eigen::InnerStride<>>;
  const Eigen::Index size = x.shape()[axis];
  const auto inner = static_cast<Eigen::Index>(Product(x.shape(), axis + 1, x.shape().size()));
  const auto each_lane = [&](auto visit) {
    for (Eigen::Index lane = 0; std::cmp_less(lane * size, x.count()); ++lane) {
      const Eigen::Index first = lane / inner * inner * size + lane % inner;
      const Eigen::InnerStride<> stride(inner);
      visit(Lane(Data<T>(x) + first, size, stride), Lane(Data<T>(out) + first, size, stride));
    }
  };
  if (x.count() == 0) return;
  each_lane([](const Lane& in, Lane result) { result = in - in.maxCoeff(); });
  Array<T> all = ArrayOf<T>(out);
  Exp::OfAll(all, all);
  each_lane([](const Lane& /*in*/, Lane result) {
    result /= static_cast<T>(result.template cast<double>().sum());
  });
}

Status Softmax(Invocation& call) {
  PLAIT_TRY(const Spec spec, call.Infer());
  PLAIT_TRY(const std::size_t axis, SoftmaxAxis(call.attributes(), *spec.shape));
  PLAIT_TRY(const Value x, call.Convert(call.value(0), Working(spec.dtype)));
  PLAIT_TRY(Value out, call.Scratch(x->dtype(), x->shape()));
  (x->dtype() == DType::kFloat32 ? SoftmaxAlong<float> : SoftmaxAlong<double>)(axis, *x, *out);
  return call.Yield(std::move(out), spec.dtype);
}

}  // namespace

void AddActivations(Registry& registry) {
  registry.Add(UnaryOp<Negative>("negative"));
  registry.Add(UnaryOp<Abs>("abs"));
  registry.Add(UnaryOp<LogicalNot>("logical_not"));
  registry.Add(UnaryOp<Sqrt>("sqrt"));
  registry.Add(UnaryOp<Exp>("exp"));
  registry.Add(UnaryOp<Log>("log"));
  registry.Add(UnaryOp<Tanh>("tanh"));
  registry.Add(UnaryOp<Sigmoid>("sigmoid"));
  registry.Add(UnaryOp<Relu>("relu"));
  registry.Add(UnaryOp<Gelu>("gelu"));
  registry.Add(MakeOp("softmax", 1, InferSoftmax, Softmax, {"axis"}));
}

}  // namespace plait::kernels
