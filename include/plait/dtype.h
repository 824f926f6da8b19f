// Element types, and the operators that reduce them.
#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "plait/status.h"

namespace plait {

// The numbers cross the wire, so new types go at the end.
enum class DType : std::uint8_t {
  kBytes,  // Any other type, as its bytes: it can be moved but not reduced.
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};
inline constexpr int kDTypeCount = 16;

// A mean is the sum divided by the number of ranks.
enum class ReduceOp : std::uint8_t { kSum, kMean, kProd, kMin, kMax, kBitAnd, kBitOr, kBitXor };
inline constexpr int kReduceOpCount = 8;

// The bytes of one element.
constexpr std::size_t SizeOf(DType dtype) {
  constexpr std::uint8_t kSizes[kDTypeCount] = {1, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
  return kSizes[static_cast<int>(dtype)];
}

// NumPy's names for types; sum, mean, prod, min, max, band, bor and bxor for operators.
std::string_view Name(DType dtype);
std::string_view Name(ReduceOp op);
Result<DType> ParseDType(std::string_view name);
Result<ReduceOp> ParseReduceOp(std::string_view name);

// Bitwise operators need integers or bool, bool has no mean, and complex numbers have no order.
bool Supports(DType dtype, ReduceOp op);

// The DType of a C++ type; kBytes for all but bool, integers, float, double and std::complex.
template <typename T>
constexpr DType DTypeOf() {
  if constexpr (std::is_same_v<T, bool>) return DType::kBool;
  if constexpr (std::is_same_v<T, float>) return DType::kFloat32;
  if constexpr (std::is_same_v<T, double>) return DType::kFloat64;
  if constexpr (std::is_same_v<T, std::complex<float>>) return DType::kComplex64;
  if constexpr (std::is_same_v<T, std::complex<double>>) return DType::kComplex128;
  if constexpr (std::is_integral_v<T>) {
    constexpr bool kSigned = std::is_signed_v<T>;
    if constexpr (sizeof(T) == 1) return kSigned ? DType::kInt8 : DType::kUInt8;
    if constexpr (sizeof(T) == 2) return kSigned ? DType::kInt16 : DType::kUInt16;
    if constexpr (sizeof(T) == 4) return kSigned ? DType::kInt32 : DType::kUInt32;
    if constexpr (sizeof(T) == 8) return kSigned ? DType::kInt64 : DType::kUInt64;
  }
  return DType::kBytes;
}

}  // namespace plait
