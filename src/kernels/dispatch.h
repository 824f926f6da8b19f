// From a DType to code for its C++ type.
#pragma once

#include <complex>
#include <cstdint>
#include <type_traits>

#include "plait/tensor.h"

namespace plait::kernels {

template <typename T>
inline constexpr bool kIsComplex = false;
template <typename T>
inline constexpr bool kIsComplex<std::complex<T>> = true;

// The type in which arithmetic on T wraps instead of overflowing.
template <typename T>
using Wrapping =
    std::conditional_t<std::is_integral_v<T>,
                       std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>, T>;

// Calls `visit` with a zero of the type, which must not be a half type. Bool is a byte.
template <typename Visit>
decltype(auto) WithType(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kInt8:
      return visit(std::int8_t{});
    case DType::kInt16:
      return visit(std::int16_t{});
    case DType::kInt32:
      return visit(std::int32_t{});
    case DType::kInt64:
      return visit(std::int64_t{});
    case DType::kUInt16:
      return visit(std::uint16_t{});
    case DType::kUInt32:
      return visit(std::uint32_t{});
    case DType::kUInt64:
      return visit(std::uint64_t{});
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat64:
      return visit(double{});
    case DType::kComplex64:
      return visit(std::complex<float>{});
    case DType::kComplex128:
      return visit(std::complex<double>{});
    default:
      return visit(std::uint8_t{});
  }
}

template <typename T>
T* Data(const Tensor& tensor) {
  return reinterpret_cast<T*>(tensor.data());
}

}  // namespace plait::kernels
