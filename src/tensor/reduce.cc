#include "tensor/reduce.h"

#include <algorithm>
#include <cstring>

#include "tensor/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/reduce.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "tensor/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::HWY_NAMESPACE {
namespace {

using Operands = std::span<const std::byte* const>;

template <ReduceOp kOp, typename D, typename V>
HWY_INLINE V Merge(D d, V a, V b) {
  using Lane = hn::TFromD<D>;
  if constexpr (kOp == ReduceOp::kSum || kOp == ReduceOp::kMean) {
    return hn::Add(a, b);
  } else if constexpr (kOp == ReduceOp::kBitAnd) {
    return hn::And(a, b);
  } else if constexpr (kOp == ReduceOp::kBitOr) {
    return hn::Or(a, b);
  } else if constexpr (kOp == ReduceOp::kBitXor) {
    return hn::Xor(a, b);
  } else if constexpr (kOp == ReduceOp::kProd && sizeof(Lane) == 1) {
    // No instruction set multiplies bytes, but the low byte of a wider product is the same.
    if constexpr (hn::MaxLanes(D()) == 1) {
      return hn::Set(d, static_cast<Lane>(hn::GetLane(a) * hn::GetLane(b)));
    } else {
      const hn::Repartition<std::uint16_t, D> wide;
      const auto x = hn::BitCast(wide, a);
      const auto y = hn::BitCast(wide, b);
      const auto even = hn::And(hn::Mul(x, y), hn::Set(wide, 0xff));
      const auto odd = hn::ShiftLeft<8>(hn::Mul(hn::ShiftRight<8>(x), hn::ShiftRight<8>(y)));
      return hn::BitCast(d, hn::Or(even, odd));
    }
  } else if constexpr (kOp == ReduceOp::kProd) {
    return hn::Mul(a, b);
  } else if constexpr (std::is_floating_point_v<Lane>) {
    // Highway's Min and Max drop NaN. Here one in `a` fails the comparison and stays.
    const auto better = kOp == ReduceOp::kMin ? hn::Lt(b, a) : hn::Lt(a, b);
    return hn::IfThenElse(hn::Or(better, hn::Not(hn::Eq(b, b))), b, a);
  } else {
    return kOp == ReduceOp::kMin ? hn::Min(a, b) : hn::Max(a, b);
  }
}

template <typename Type, ReduceOp kOp, typename D>
HWY_INLINE void Finish(D d, hn::Vec<D> v, int divisor, typename Type::Stored* to) {
  if constexpr (kOp == ReduceOp::kMean) {
    v = hn::Div(v, hn::Set(d, static_cast<typename Type::Lane>(divisor)));
  }
  Type::Store(d, v, to);
}

// Reduces from `i` on while a whole vector is left, and returns where it stopped.
template <typename Type, ReduceOp kOp, typename D>
HWY_INLINE std::size_t ReduceVectors(D d, Operands operands, std::byte* out, std::size_t i,
                                     std::size_t count, int divisor) {
  using Stored = typename Type::Stored;
  const auto* first = reinterpret_cast<const Stored*>(operands[0]);
  auto* to = reinterpret_cast<Stored*>(out);
  const std::size_t lanes = hn::Lanes(d);
  // The processor's own prefetching stops at every page. This stops at the end, past which a peer
  // may be at work.
  constexpr std::size_t kAhead = 1024 / sizeof(Stored);
  if (operands.size() == 2) {
    const auto* second = reinterpret_cast<const Stored*>(operands[1]);
    for (; i + lanes <= count; i += lanes) {
      if (i + kAhead < count) {
        hwy::Prefetch(first + i + kAhead);
        hwy::Prefetch(second + i + kAhead);
      }
      const auto v = Merge<kOp>(d, Type::Load(d, first + i), Type::Load(d, second + i));
      Finish<Type, kOp>(d, v, divisor, to + i);
    }
    return i;
  }
  for (; i + lanes <= count; i += lanes) {
    auto v = Type::Load(d, first + i);
    for (const std::byte* operand : operands.subspan(1)) {
      const Stored* next = reinterpret_cast<const Stored*>(operand) + i;
      if (i + kAhead < count) hwy::Prefetch(next + kAhead);
      v = Merge<kOp>(d, v, Type::Load(d, next));
    }
    Finish<Type, kOp>(d, v, divisor, to + i);
  }
  return i;
}

template <typename Type, ReduceOp kOp>
HWY_NOINLINE void Run(Operands operands, std::byte* out, std::size_t count, int divisor = 1) {
  using Lane = typename Type::Lane;
  const std::size_t tail =
      ReduceVectors<Type, kOp>(hn::ScalableTag<Lane>(), operands, out, 0, count, divisor);
  ReduceVectors<Type, kOp>(hn::CappedTag<Lane, 1>(), operands, out, tail, count, divisor);
}

template <typename Type>
void AddFloats(const Reduction& r, Operands operands, std::byte* out, std::size_t count) {
  if (r.divisor != 1) return Run<Type, ReduceOp::kMean>(operands, out, count, r.divisor);
  Run<Type, ReduceOp::kSum>(operands, out, count);
}

template <typename Type>
void ReduceFloats(const Reduction& r, Operands operands, std::byte* out, std::size_t count) {
  switch (r.op) {
    case ReduceOp::kProd:
      return Run<Type, ReduceOp::kProd>(operands, out, count);
    case ReduceOp::kMin:
      return Run<Type, ReduceOp::kMin>(operands, out, count);
    case ReduceOp::kMax:
      return Run<Type, ReduceOp::kMax>(operands, out, count);
    default:
      return AddFloats<Type>(r, operands, out, count);
  }
}

template <typename T>
void ReduceIntegers(const Reduction& r, Operands operands, std::byte* out, std::size_t count) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;
  using Bits = Plain<std::uint8_t>;
  const std::size_t bytes = count * sizeof(T);
  switch (r.op) {
    case ReduceOp::kProd:
      return Run<Wrapping, ReduceOp::kProd>(operands, out, count);
    case ReduceOp::kMin:
      return Run<Plain<T>, ReduceOp::kMin>(operands, out, count);
    case ReduceOp::kMax:
      return Run<Plain<T>, ReduceOp::kMax>(operands, out, count);
    case ReduceOp::kBitAnd:
      return Run<Bits, ReduceOp::kBitAnd>(operands, out, bytes);
    case ReduceOp::kBitOr:
      return Run<Bits, ReduceOp::kBitOr>(operands, out, bytes);
    case ReduceOp::kBitXor:
      return Run<Bits, ReduceOp::kBitXor>(operands, out, bytes);
    default:
      Run<Wrapping, ReduceOp::kSum>(operands, out, count);
  }
  if (r.divisor == 1) return;
  using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  for (T& sum : std::span(reinterpret_cast<T*>(out), count)) {
    sum = static_cast<T>(static_cast<Wide>(sum) / static_cast<Wide>(r.divisor));
  }
}

void ReduceBooleans(const Reduction& r, Operands operands, std::byte* out, std::size_t count) {
  switch (r.op) {
    case ReduceOp::kProd:
    case ReduceOp::kMin:
    case ReduceOp::kBitAnd:
      return Run<Boolean, ReduceOp::kBitAnd>(operands, out, count);
    case ReduceOp::kBitXor:
      return Run<Boolean, ReduceOp::kBitXor>(operands, out, count);
    default:
      return Run<Boolean, ReduceOp::kBitOr>(operands, out, count);
  }
}

template <typename T>
void ReduceComplex(const Reduction& r, Operands operands, std::byte* out, std::size_t count) {
  if (r.op != ReduceOp::kProd) return ReduceFloats<Plain<T>>(r, operands, out, 2 * count);
  const hn::CappedTag<T, 1> one;
  for (std::size_t i = 0; i < 2 * count; i += 2) {
    T real = reinterpret_cast<const T*>(operands[0])[i];
    T imaginary = reinterpret_cast<const T*>(operands[0])[i + 1];
    for (const std::byte* operand : operands.subspan(1)) {
      const T* factor = reinterpret_cast<const T*>(operand) + i;
      const T next_real = real * factor[0] - imaginary * factor[1];
      imaginary = real * factor[1] + imaginary * factor[0];
      real = next_real;
    }
    Plain<T>::Store(one, hn::Set(one, real), reinterpret_cast<T*>(out) + i);
    Plain<T>::Store(one, hn::Set(one, imaginary), reinterpret_cast<T*>(out) + i + 1);
  }
}

void ReduceAny(const Reduction& r, Operands operands, std::byte* out, std::size_t count) {
  switch (r.dtype) {
    case DType::kBytes:
    case DType::kUInt8:
      return ReduceIntegers<std::uint8_t>(r, operands, out, count);
    case DType::kBool:
      return ReduceBooleans(r, operands, out, count);
    case DType::kInt8:
      return ReduceIntegers<std::int8_t>(r, operands, out, count);
    case DType::kInt16:
      return ReduceIntegers<std::int16_t>(r, operands, out, count);
    case DType::kInt32:
      return ReduceIntegers<std::int32_t>(r, operands, out, count);
    case DType::kInt64:
      return ReduceIntegers<std::int64_t>(r, operands, out, count);
    case DType::kUInt16:
      return ReduceIntegers<std::uint16_t>(r, operands, out, count);
    case DType::kUInt32:
      return ReduceIntegers<std::uint32_t>(r, operands, out, count);
    case DType::kUInt64:
      return ReduceIntegers<std::uint64_t>(r, operands, out, count);
    case DType::kFloat16:
      return ReduceFloats<Float16>(r, operands, out, count);
    case DType::kBFloat16:
      return Adds(r.op) ? AddFloats<ScaledBFloat16>(r, operands, out, count)
                        : ReduceFloats<BFloat16>(r, operands, out, count);
    case DType::kFloat32:
      return ReduceFloats<Plain<float>>(r, operands, out, count);
    case DType::kFloat64:
      return ReduceFloats<Plain<double>>(r, operands, out, count);
    case DType::kComplex64:
      return ReduceComplex<float>(r, operands, out, count);
    case DType::kComplex128:
      return ReduceComplex<double>(r, operands, out, count);
  }
}

template <typename From, typename To>
void ConvertFloats(const std::byte* from_bytes, std::byte* to_bytes, std::size_t count,
                   float scale) {
  const auto* from = reinterpret_cast<const typename From::Stored*>(from_bytes);
  auto* to = reinterpret_cast<typename To::Stored*>(to_bytes);
  const hn::ScalableTag<float> d;
  const hn::CappedTag<float, 1> one;
  std::size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d))
    To::Store(d, hn::Mul(From::Load(d, from + i), hn::Set(d, scale)), to + i);
  for (; i < count; ++i)
    To::Store(one, hn::Mul(From::Load(one, from + i), hn::Set(one, scale)), to + i);
}

template <typename Type>
void ConvertHalf(bool widen, const std::byte* from, std::byte* to, std::size_t count,
                 int headroom) {
  const auto scale = static_cast<float>(1 << headroom);
  if (widen) return ConvertFloats<Type, Plain<float>>(from, to, count, 1 / scale);
  ConvertFloats<Plain<float>, Type>(from, to, count, scale);
}

template <typename T>
void ConvertInteger(bool widen, const std::byte* from, std::byte* to, std::size_t count) {
  if (widen) {
    std::copy_n(reinterpret_cast<const T*>(from), count, reinterpret_cast<std::int64_t*>(to));
  } else {
    std::copy_n(reinterpret_cast<const std::int64_t*>(from), count, reinterpret_cast<T*>(to));
  }
}

void Convert(DType dtype, bool widen, const std::byte* from, std::byte* to, std::size_t count,
             int headroom) {
  switch (dtype) {
    case DType::kFloat16:
      return ConvertHalf<Float16>(widen, from, to, count, headroom);
    case DType::kBFloat16:
      return ConvertHalf<BFloat16>(widen, from, to, count, headroom);
    case DType::kInt8:
      return ConvertInteger<std::int8_t>(widen, from, to, count);
    case DType::kInt16:
      return ConvertInteger<std::int16_t>(widen, from, to, count);
    case DType::kInt32:
      return ConvertInteger<std::int32_t>(widen, from, to, count);
    case DType::kUInt8:
      return ConvertInteger<std::uint8_t>(widen, from, to, count);
    case DType::kUInt16:
      return ConvertInteger<std::uint16_t>(widen, from, to, count);
    case DType::kUInt32:
      return ConvertInteger<std::uint32_t>(widen, from, to, count);
    default:
      std::memcpy(to, from, count * SizeOf(dtype));
  }
}

}  // namespace
}  // namespace plait::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait {

HWY_EXPORT(ReduceAny);
HWY_EXPORT(Convert);

void Reduce(const Reduction& reduction, std::span<const std::byte* const> operands, std::byte* out,
            std::size_t count) {
  const StandardFloatMode mode;
  HWY_DYNAMIC_DISPATCH(ReduceAny)(reduction, operands, out, count);
}

const char* SimdLevel() { return hwy::TargetName(hwy::SupportedAndGeneratedTargets().front()); }

DType Widened(DType dtype) {
  if (IsHalf(dtype)) return DType::kFloat32;
  return IsInteger(dtype) && dtype != DType::kUInt64 ? DType::kInt64 : dtype;
}

void WidenScaled(DType dtype, const std::byte* narrow, std::byte* wide, std::size_t count,
                 int headroom) {
  const StandardFloatMode mode;
  HWY_DYNAMIC_DISPATCH(Convert)(dtype, true, narrow, wide, count, headroom);
}

void NarrowScaled(DType dtype, const std::byte* wide, std::byte* narrow, std::size_t count,
                  int headroom) {
  const StandardFloatMode mode;
  HWY_DYNAMIC_DISPATCH(Convert)(dtype, false, wide, narrow, count, headroom);
}

}  // namespace plait
#endif
