#include "kernels/cast.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "kernels/dispatch.h"
#include "kernels/rules.h"

namespace plait::kernels {
namespace {

template <typename To, typename From>
To Convert(From x) {
  if constexpr (kIsComplex<From> && !kIsComplex<To>) {
    return Convert<To>(x.real());
  } else if constexpr (kIsComplex<To> && !kIsComplex<From>) {
    return To(static_cast<typename To::value_type>(x));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (x >= static_cast<From>(Limits::max())) return Limits::max();
    if (x <= static_cast<From>(Limits::min())) return Limits::min();
    return std::isnan(x) ? To{} : static_cast<To>(x);
  } else {
    return static_cast<To>(x);
  }
}

// Rounds to odd, after which rounding to a half type gives what rounding once would have.
float ToStickyFloat(double x) {
  const auto near = static_cast<float>(x);
  if (near == x || !std::isfinite(near)) return near;
  const auto bits = std::bit_cast<std::uint32_t>(near);
  return std::bit_cast<float>((std::abs(near) > std::abs(x) ? bits - 1 : bits) | 1U);
}

void CastRun(DType from, const std::byte* in, DType to, std::byte* out, std::size_t count) {
  WithType(from, [&]<typename From>(From /*zero*/) {
    const auto* source = reinterpret_cast<const From*>(in);
    if (to == DType::kBool) {
      for (std::size_t i = 0; i < count; ++i) out[i] = std::byte{source[i] != From{}};
      return;
    }
    WithType(to, [&]<typename To>(To /*zero*/) {
      std::transform(source, source + count, reinterpret_cast<To*>(out),
                     [](From x) { return Convert<To>(x); });
    });
  });
}

}  // namespace

void Cast(const Tensor& from, const Tensor& to) {
  if (!IsHalf(from.dtype()) && !IsHalf(to.dtype())) {
    return CastRun(from.dtype(), from.data(), to.dtype(), to.data(), from.count());
  }
  constexpr std::size_t kRun = 1024;
  std::array<float, kRun> floats{};
  auto* middle = reinterpret_cast<std::byte*>(floats.data());
  for (std::size_t first = 0; first < from.count(); first += kRun) {
    const std::size_t count = std::min(kRun, from.count() - first);
    const std::byte* in = from.data() + first * SizeOf(from.dtype());
    std::byte* out = to.data() + first * SizeOf(to.dtype());
    if (IsHalf(from.dtype())) {
      Widen(from.dtype(), in, middle, count);
    } else if (from.dtype() == DType::kFloat64) {
      const auto* doubles = reinterpret_cast<const double*>(in);
      std::transform(doubles, doubles + count, floats.begin(), ToStickyFloat);
    } else {
      CastRun(from.dtype(), in, DType::kFloat32, middle, count);
    }
    if (IsHalf(to.dtype())) {
      Narrow(to.dtype(), middle, out, count);
    } else {
      CastRun(DType::kFloat32, middle, to.dtype(), out, count);
    }
  }
}

}  // namespace plait::kernels
