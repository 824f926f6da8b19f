// Arithmetic, comparisons and logic on two operands, and `where`.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/dispatch.h"
#include "kernels/elementwise.h"
#include "kernels/invocation.h"
#include "kernels/rules.h"

namespace plait::kernels {
namespace {

// Each function of two elements derives from this, and hides what does not suit it.
struct Arithmetic {
  static constexpr bool kComplex = true;
  static constexpr bool kExact = true;
  static constexpr bool kCompares = false;
  // The type that both operands are brought to; kBytes if there is none.
  static DType Common(DType promoted) { return promoted; }
  // For operands that are both integers.
  static Status CheckSecond(const Tensor& /*b*/) { return {}; }
};

template <typename Predicate>
bool AnyInteger(const Tensor& tensor, Predicate predicate) {
  return WithType(tensor.dtype(), [&]<typename T>(T /*zero*/) {
    if constexpr (std::is_integral_v<T>) {
      return std::ranges::any_of(tensor.elements<T>(), predicate);
    }
    return false;
  });
}

struct Division : Arithmetic {
  static DType Common(DType promoted) { return promoted == DType::kBool ? DType::kInt8 : promoted; }
  static Status CheckSecond(const Tensor& b) {
    return AnyInteger(b, [](auto x) { return x == 0; }) ? Invalid("integer division by zero")
                                                        : Status();
  }
};

struct Add : Arithmetic {
  template <typename T>
  static T Of(T a, T b) {
    return static_cast<T>(Wrapping<T>(a) + Wrapping<T>(b));
  }
};

struct Subtract : Arithmetic {
  static DType Common(DType promoted) {
    return promoted == DType::kBool ? DType::kBytes : promoted;
  }
  template <typename T>
  static T Of(T a, T b) {
    return static_cast<T>(Wrapping<T>(a) - Wrapping<T>(b));
  }
};

struct Multiply : Arithmetic {
  template <typename T>
  static T Of(T a, T b) {
    return static_cast<T>(Wrapping<T>(a) * Wrapping<T>(b));
  }
};

struct Divide : Division {
  static constexpr bool kExact = false;
  static DType Common(DType promoted) { return IsExact(promoted) ? DType::kFloat64 : promoted; }
  template <typename T>
  static T Of(T a, T b) {
    return a / b;
  }
};

// The remainder has the sign of the divisor.
struct Remainder : Division {
  static constexpr bool kComplex = false;
  template <typename T>
  static T Of(T a, T b) {
    if constexpr (std::is_unsigned_v<T>) {
      return a % b;
    } else if constexpr (std::is_integral_v<T>) {
      const T rest = b == -1 ? 0 : a % b;
      return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
    } else {
      const T rest = std::fmod(a, b);
      if (rest == 0) return std::copysign(T{}, b);
      return (rest < 0) != (b < 0) ? rest + b : rest;
    }
  }
};

struct FloorDivide : Division {
  static constexpr bool kComplex = false;
  template <typename T>
  static T Of(T a, T b) {
    if constexpr (std::is_unsigned_v<T>) {
      return a / b;
    } else if constexpr (std::is_integral_v<T>) {
      if (b == -1) return Subtract::Of(T{}, a);  // The least number would trap.
      return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
    } else {
      if (b == 0) return a / b;
      const T rest = std::fmod(a, b);
      return std::round((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
    }
  }
};

struct Power : Division {
  static constexpr bool kComplex = false;
  static Status CheckSecond(const Tensor& b) {
    return AnyInteger(b, [](auto x) { return std::cmp_less(x, 0); })
               ? Invalid("an integer cannot be raised to a negative power")
               : Status();
  }
  template <typename T>
  static T Of(T a, T b) {
    if constexpr (std::is_integral_v<T>) {
      T power = 1;
      for (; b > 0; b /= 2, a = Multiply::Of(a, a)) {
        if (b % 2 == 1) power = Multiply::Of(power, a);
      }
      return power;
    } else {
      return std::pow(a, b);
    }
  }
};

template <bool kLarger>
struct Extreme : Arithmetic {
  static constexpr bool kComplex = false;
  template <typename T>
  static T Of(T a, T b) {
    if constexpr (std::is_floating_point_v<T>) {
      if (std::isnan(b)) return b;
    }
    return (kLarger ? a < b : b < a) ? b : a;
  }
};

template <typename Relation, bool kUnordered = false>
struct Comparison : Arithmetic {
  static constexpr bool kComplex = kUnordered;
  static constexpr bool kCompares = true;
  template <typename T>
  static std::uint8_t Of(T a, T b) {
    return Relation()(a, b);
  }
  static std::uint8_t Of(std::int64_t a, std::uint64_t b) { return Of<__int128_t>(a, b); }
  static std::uint8_t Of(std::uint64_t a, std::int64_t b) { return Of<__int128_t>(a, b); }
};

template <bool kAny>
struct Logical : Extreme<kAny> {
  static DType Common(DType /*promoted*/) { return DType::kBool; }
};

template <typename Function, typename T, typename U = T>
void Loop(const Row& row) {
  const auto* a = reinterpret_cast<const T*>(row.a);
  const auto* b = reinterpret_cast<const U*>(row.b);
  auto* out = reinterpret_cast<decltype(Function::Of(*a, *b))*>(row.out);
  const std::size_t count = row.count;
  if (row.b_fixed) {
    const U y = *b;
    for (std::size_t i = 0; i < count; ++i) out[i] = Function::Of(a[i], y);
  } else if (row.a_fixed) {
    const T x = *a;
    for (std::size_t i = 0; i < count; ++i) out[i] = Function::Of(x, b[i]);
  } else {
    for (std::size_t i = 0; i < count; ++i) out[i] = Function::Of(a[i], b[i]);
  }
}

// Null where the function is not defined.
template <typename Function>
RowLoop LoopFor(DType dtype) {
  if (dtype == DType::kBytes) return nullptr;
  if (dtype == DType::kBool && !Function::kCompares) {
    constexpr bool kAny =
        std::is_same_v<Function, Add> || std::is_base_of_v<Extreme<true>, Function>;
    return Loop<Extreme<kAny>, std::uint8_t>;
  }
  return WithType(dtype, []<typename T>(T /*zero*/) -> RowLoop {
    if constexpr (kIsComplex<T> ? Function::kComplex : Function::kExact || !std::is_integral_v<T>) {
      return Loop<Function, T>;
    }
    return nullptr;
  });
}

// No type holds both int64 and uint64, so a comparison takes each as it is.
template <typename Function>
RowLoop MixedLoopFor(bool first_signed) {
  if constexpr (Function::kCompares) {
    return first_signed ? Loop<Function, std::int64_t, std::uint64_t>
                        : Loop<Function, std::uint64_t, std::int64_t>;
  }
  return nullptr;
}

// What Arithmetic says, as data, so that all functions share one kernel.
struct Binary {
  template <typename Function>
  static constexpr Binary Of() {
    return {Function::Common, LoopFor<Function>, MixedLoopFor<Function>, Function::CheckSecond,
            Function::kCompares};
  }

  Result<Spec> Infer(Specs inputs) const {
    const DType promoted = Promote(inputs[0].dtype, inputs[1].dtype);
    const DType both = common(promoted);
    if (loop_for(Working(both)) == nullptr) return Unsupported(promoted);
    PLAIT_TRY(std::optional<Dims> shape, Broadcast(inputs[0].shape, inputs[1].shape));
    return Spec{compares ? DType::kBool : both, std::move(shape)};
  }

  Status Run(Invocation& call) const {
    const std::span<Value> operands(&call.value(0), 2);
    const Tensor& a = *operands[0];
    const Tensor& b = *operands[1];
    const DType promoted = a.dtype() == b.dtype() ? a.dtype() : Promote(a.dtype(), b.dtype());
    const DType both = common(promoted);
    const DType working = Working(both);
    const bool exact = IsExact(a.dtype()) && IsExact(b.dtype());
    const bool mixed = compares && exact && !IsExact(working);
    const RowLoop loop = mixed ? mixed_loop_for(!IsUnsigned(a.dtype())) : loop_for(working);
    if (loop == nullptr) return Unsupported(promoted);
    if (exact) {
      PLAIT_RETURN_IF_ERROR(call.Expect(b.count()));
      PLAIT_RETURN_IF_ERROR(check_second(b));
    }
    std::optional<Dims> wider;
    if (!b.shape().empty() && a.shape() != b.shape()) {
      PLAIT_TRY(wider, Broadcast(a.shape(), b.shape()));
    }
    std::array<Value, 2> converted;
    for (int i = 0; i < 2; ++i) {
      const DType own = operands[i]->dtype();
      const DType wanted = !mixed ? working : IsUnsigned(own) ? DType::kUInt64 : DType::kInt64;
      if (own == wanted) continue;
      PLAIT_TRY(converted[i], call.Convert(operands[i], wanted));
    }
    PLAIT_TRY(Value out,
              call.Reuse(operands, compares ? DType::kBool : working, wider ? *wider : a.shape()));
    ForEachRow(loop, converted[0] ? *converted[0] : a, converted[1] ? *converted[1] : b, *out);
    return call.Yield(std::move(out), compares ? DType::kBool : both);
  }

  DType (*common)(DType);
  RowLoop (*loop_for)(DType);
  RowLoop (*mixed_loop_for)(bool);
  Status (*check_second)(const Tensor&);
  bool compares;
};

template <typename Function>
Op BinaryOp(const char* name) {
  static constexpr Binary kBinary = Binary::Of<Function>();
  Op op = MakeOp(
      name, 2, [](Specs inputs, const Attributes& /*none*/) { return kBinary.Infer(inputs); },
      [](Invocation& call) { return kBinary.Run(call); });
  op.takes_any_number = Function::kCompares || !Function::kExact;
  return op;
}

Result<Spec> InferWhere(Specs inputs, const Attributes& /*none*/) {
  PLAIT_TRY(const std::optional<Dims> values, Broadcast(inputs[1].shape, inputs[2].shape));
  PLAIT_TRY(std::optional<Dims> shape, Broadcast(inputs[0].shape, values));
  return Spec{Promote(inputs[1].dtype, inputs[2].dtype), std::move(shape)};
}

// Overwrites `out` with b where a is true.
template <std::size_t kBytes>
void Overwrite(const Row& row) {
  for (std::size_t i = 0; i < row.count; ++i) {
    if (row.a[row.a_fixed ? 0 : i] == std::byte{}) continue;
    std::memcpy(row.out + i * kBytes, row.b + (row.b_fixed ? 0 : i * kBytes), kBytes);
  }
}

Status Where(Invocation& call) {
  constexpr std::array kBySize = {Overwrite<1>, Overwrite<2>, Overwrite<4>, Overwrite<8>,
                                  Overwrite<16>};
  PLAIT_TRY(const Tensor* out, call.AllocateInferred());
  PLAIT_TRY(const Value condition, call.Convert(call.value(0), DType::kBool));
  PLAIT_TRY(const Value yes, call.Convert(call.value(1), out->dtype()));
  PLAIT_TRY(const Value no, call.Convert(call.value(2), out->dtype()));
  Spread(*no, *out);
  ForEachRow(kBySize.at(std::countr_zero(SizeOf(out->dtype()))), *condition, *yes, *out);
  return {};
}

}  // namespace

RowLoop AddLoop(DType dtype) { return LoopFor<Add>(dtype); }

void AddArithmetic(Registry& registry) {
  registry.Add(BinaryOp<Add>("add"));
  registry.Add(BinaryOp<Subtract>("subtract"));
  registry.Add(BinaryOp<Multiply>("multiply"));
  registry.Add(BinaryOp<Divide>("divide"));
  registry.Add(BinaryOp<FloorDivide>("floor_divide"));
  registry.Add(BinaryOp<Remainder>("remainder"));
  registry.Add(BinaryOp<Power>("power"));
  registry.Add(BinaryOp<Extreme<true>>("maximum"));
  registry.Add(BinaryOp<Extreme<false>>("minimum"));
  registry.Add(BinaryOp<Comparison<std::equal_to<>, true>>("equal"));
  registry.Add(BinaryOp<Comparison<std::not_equal_to<>, true>>("not_equal"));
  registry.Add(BinaryOp<Comparison<std::less<>>>("less"));
  registry.Add(BinaryOp<Comparison<std::less_equal<>>>("less_equal"));
  registry.Add(BinaryOp<Comparison<std::greater<>>>("greater"));
  registry.Add(BinaryOp<Comparison<std::greater_equal<>>>("greater_equal"));
  registry.Add(BinaryOp<Logical<false>>("logical_and"));
  registry.Add(BinaryOp<Logical<true>>("logical_or"));
  Op where = MakeOp("where", 3, InferWhere, Where);
  where.selector = 0;
  registry.Add(std::move(where));
}

}  // namespace plait::kernels
