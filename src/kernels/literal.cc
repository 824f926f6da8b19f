#include "kernels/literal.h"

#include "base/try.h"
#include "base/wording.h"
#include "kernels/cast.h"
#include "kernels/rules.h"

namespace plait::kernels {
namespace {

bool Fits(std::int64_t number, DType dtype) {
  const int spare_bits = 64 - 8 * static_cast<int>(SizeOf(dtype));
  if (IsUnsigned(dtype)) return number >= 0 && std::cmp_less_equal(number, ~0ULL >> spare_bits);
  return number << spare_bits >> spare_bits == number;
}

}  // namespace

DType TypeBeside(const Op& op, Specs inputs, std::size_t index) {
  DType beside = DType::kBytes;
  if (std::cmp_equal(index, op.selector)) return beside;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].dtype == DType::kBytes || std::cmp_equal(i, op.selector)) continue;
    beside = beside == DType::kBytes ? inputs[i].dtype : Promote(beside, inputs[i].dtype);
  }
  return beside;
}

Result<Value> ValueOf(const Number& number, DType beside) {
  return std::visit(
      [&]<typename T>(T plain) -> Result<Value> {
        DType dtype = DTypeOf<T>();
        if (beside != DType::kBytes && KindOf(beside) >= KindOf(dtype)) {
          dtype = beside;
        } else if (IsComplex(dtype) && beside != DType::kBytes && !IsExact(beside)) {
          dtype = Promote(beside, DType::kComplex64);
        }
        if constexpr (std::is_same_v<T, std::int64_t>) {
          if (IsInteger(dtype) && !Fits(plain, dtype)) {
            return Invalid("the number {} does not fit in {}", plain, Name(dtype));
          }
        }
        PLAIT_TRY(Value value, Value::Allocate(nullptr, dtype, {}));
        Cast(Tensor(&plain, DTypeOf<T>(), {}), *value);
        return value;
      },
      number);
}

}  // namespace plait::kernels
