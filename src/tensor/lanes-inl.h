// How each element type is loaded into vector lanes and stored from them. Highway includes this
// once for each instruction set.
//
// The half types are converted here, bit by bit, because Highway 1.0 truncates to bfloat16 and,
// without F16C, loses float16's infinity and NaN.
#if defined(PLAIT_TENSOR_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_TENSOR_LANES_INL_H_
#undef PLAIT_TENSOR_LANES_INL_H_
#else
#define PLAIT_TENSOR_LANES_INL_H_
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <limits>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace plait::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <typename D, typename V>
HWY_INLINE V CanonicalNaN(D d, V v) {
  using Lane = hn::TFromD<D>;
  if constexpr (std::is_floating_point_v<Lane>) {
    return hn::IfThenElse(hn::Eq(v, v), v, hn::Set(d, std::numeric_limits<Lane>::quiet_NaN()));
  } else {
    return v;
  }
}

template <typename T>
struct Plain {
  using Stored = T;
  using Lane = T;
  template <typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const Stored* from) {
    return hn::LoadU(d, from);
  }
  template <typename D>
  static HWY_INLINE void Store(D d, hn::Vec<D> v, Stored* to) {
    hn::StoreU(CanonicalNaN(d, v), d, to);
  }
};

// Any byte but zero is true, and comes out as 1.
struct Boolean : Plain<std::uint8_t> {
  template <typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const Stored* from) {
    return hn::Min(hn::LoadU(d, from), hn::Set(d, 1));
  }
};

// Sixteen bits in the low half of a 32-bit lane.
struct Half {
  using Stored = std::uint16_t;
  using Lane = float;
  template <typename D>
  static HWY_INLINE auto LoadBits(D /*d*/, const Stored* from) {
    return hn::PromoteTo(hn::Rebind<std::uint32_t, D>(), hn::LoadU(hn::Rebind<Stored, D>(), from));
  }
  template <typename D, typename V>
  static HWY_INLINE void StoreBits(D /*d*/, V bits, Stored* to) {
    const hn::Rebind<Stored, D> narrow;
    hn::StoreU(hn::DemoteTo(narrow, hn::BitCast(hn::Rebind<std::int32_t, D>(), bits)), narrow, to);
  }
  // Drops the low `kBits` bits, rounding to nearest even.
  template <int kBits, typename DU, typename V>
  static HWY_INLINE V RoundOff(DU du, V bits) {
    const V odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(du, 1));
    const V below_half = hn::Set(du, (1U << (kBits - 1)) - 1);
    return hn::ShiftRight<kBits>(hn::Add(hn::Add(bits, below_half), odd));
  }
};

struct BFloat16 : Half {
  template <typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const Stored* from) {
    return hn::BitCast(d, hn::ShiftLeft<16>(LoadBits(d, from)));
  }
  template <typename D>
  static HWY_INLINE void Store(D d, hn::Vec<D> v, Stored* to) {
    const hn::Rebind<std::uint32_t, D> du;
    StoreBits(d, RoundOff<16>(du, hn::BitCast(du, CanonicalNaN(d, v))), to);
  }
};

// For sums, which could leave float32's range on the way. Scaling down loses nothing, since
// float32's denormals go 16 bits further than bfloat16's.
struct ScaledBFloat16 : BFloat16 {
  template <typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const Stored* from) {
    return hn::Mul(BFloat16::Load(d, from), hn::Set(d, 0x1p-16F));
  }
  template <typename D>
  static HWY_INLINE void Store(D d, hn::Vec<D> v, Stored* to) {
    BFloat16::Store(d, hn::Mul(v, hn::Set(d, 0x1p16F)), to);
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)

struct Float16 : Half {
  template <typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const Stored* from) {
    const auto bits = hn::LoadU(hn::Rebind<Stored, D>(), from);
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
  }
  template <typename D>
  static HWY_INLINE void Store(D d, hn::Vec<D> v, Stored* to) {
    const hn::Rebind<Stored, D> narrow;
    const auto half = hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), CanonicalNaN(d, v));
    hn::StoreU(hn::BitCast(narrow, half), narrow, to);
  }
};

#else

struct Float16 : Half {
  template <typename D>
  static HWY_INLINE hn::Vec<D> Load(D d, const Stored* from) {
    const hn::Rebind<std::uint32_t, D> du;
    const auto bits = LoadBits(d, from);
    const auto sign = hn::ShiftLeft<16>(hn::And(bits, hn::Set(du, 0x8000)));
    // Moved into place, the exponent is 112 too low, for denormals as well.
    const auto moved = hn::BitCast(d, hn::ShiftLeft<13>(hn::And(bits, hn::Set(du, 0x7fff))));
    const auto value = hn::Mul(moved, hn::Set(d, 0x1p112F));
    const auto special = hn::Or(value, hn::Set(d, std::numeric_limits<float>::infinity()));
    const auto magnitude = hn::IfThenElse(hn::Lt(value, hn::Set(d, 0x1p16F)), value, special);
    return hn::Or(magnitude, hn::BitCast(d, sign));
  }
  template <typename D>
  static HWY_INLINE void Store(D d, hn::Vec<D> v, Stored* to) {
    const hn::Rebind<std::uint32_t, D> du;
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(du, v)), hn::Set(du, 0x8000));
    // 2^16 is the first value past the last exponent, which is to say infinity.
    const auto magnitude = hn::Min(hn::Abs(v), hn::Set(d, 0x1p16F));
    const auto normal =
        RoundOff<13>(du, hn::Sub(hn::BitCast(du, magnitude), hn::Set(du, 112U << 23)));
    // The last place of 0.5 is worth 2^-24, as that of a denormal is, so the sum does the rounding.
    const auto half = hn::Set(d, 0.5F);
    const auto denormal = hn::Sub(hn::BitCast(du, hn::Add(magnitude, half)), hn::BitCast(du, half));
    const auto small = hn::RebindMask(du, hn::Lt(magnitude, hn::Set(d, 0x1p-14F)));
    const auto number = hn::Or(hn::IfThenElse(small, denormal, normal), sign);
    StoreBits(d, hn::IfThenElse(hn::RebindMask(du, hn::Eq(v, v)), number, hn::Set(du, 0x7e00)), to);
  }
};

#endif

}  // namespace plait::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
