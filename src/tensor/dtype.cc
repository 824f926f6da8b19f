#include "plait/dtype.h"

#include <array>

#include "base/wording.h"
#include "tensor/reduce.h"

namespace plait {
namespace {

constexpr std::array<std::string_view, kDTypeCount> kDTypeNames = {
    "bytes",  "bool",   "int8",    "int16",    "int32",   "int64",   "uint8",     "uint16",
    "uint32", "uint64", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"};

constexpr std::array<std::string_view, kReduceOpCount> kOpNames = {"sum", "mean", "prod", "min",
                                                                   "max", "band", "bor",  "bxor"};

}  // namespace

std::string_view Name(DType dtype) { return NameOf(dtype, kDTypeNames); }

std::string_view Name(ReduceOp op) { return NameOf(op, kOpNames); }

Result<DType> ParseDType(std::string_view name) {
  return Choose<DType>("the element type", name, kDTypeNames);
}

Result<ReduceOp> ParseReduceOp(std::string_view name) {
  return Choose<ReduceOp>("the operator", name, kOpNames);
}

bool Supports(DType dtype, ReduceOp op) {
  if (dtype == DType::kBytes) return false;
  switch (op) {
    case ReduceOp::kSum:
    case ReduceOp::kProd:
      return true;
    case ReduceOp::kMean:
      return dtype != DType::kBool;
    case ReduceOp::kMin:
    case ReduceOp::kMax:
      return dtype != DType::kComplex64 && dtype != DType::kComplex128;
    case ReduceOp::kBitAnd:
    case ReduceOp::kBitOr:
    case ReduceOp::kBitXor:
      return dtype == DType::kBool || IsInteger(dtype);
  }
  return false;
}

}  // namespace plait
