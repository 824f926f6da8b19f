// The operands of an op that are given in place: tensors and plain numbers.
#pragma once

#include "kernels/op.h"
#include "plait/operand.h"
#include "tensor/value.h"

namespace plait::kernels {

using Number = std::variant<bool, std::int64_t, double, std::complex<double>>;

// An operand whose tensor, if it is one, has been copied.
template <typename Reference>
using Operand = std::variant<Reference, Value, Number>;

// `convert` turns the user's kind of reference into the runtime's.
template <typename Reference, typename Given, typename Convert>
Result<Operand<Reference>> Own(const OperandOf<Given>& operand, Convert convert) {
  return std::visit(
      [&]<typename T>(const T& given) -> Result<Operand<Reference>> {
        const auto wrap = [](auto made) -> Result<Operand<Reference>> {
          if (!made.ok()) return made.status();
          return Operand<Reference>(*std::move(made));
        };
        if constexpr (std::is_same_v<T, Given>) {
          return wrap(convert(given));
        } else if constexpr (std::is_same_v<T, Tensor>) {
          return wrap(Value::Copy(nullptr, given));
        } else {
          return Operand<Reference>(Number(given));
        }
      },
      operand);
}

// A number has the type of `beside` if that is of its kind or a wider one. kBytes is for none.
Result<Value> ValueOf(const Number& number, DType beside);

// The type that a number takes as input `index`. In `inputs`, numbers have the type kBytes.
DType TypeBeside(const Op& op, Specs inputs, std::size_t index);

// Turns the numbers into values, and appends the specs of all operands.
template <typename Reference, typename SpecOfReference>
Status Resolve(const Op& op, std::span<Operand<Reference>> operands, SpecOfReference spec_of,
               std::vector<Spec>& specs) {
  for (const Operand<Reference>& operand : operands) {
    if (const auto* reference = std::get_if<Reference>(&operand)) {
      specs.push_back(spec_of(*reference));
    } else if (const auto* value = std::get_if<Value>(&operand)) {
      specs.push_back({(*value)->dtype(), (*value)->shape()});
    } else {
      specs.push_back({DType::kBytes});
    }
  }
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const auto* number = std::get_if<Number>(&operands[i]);
    if (number == nullptr) continue;
    Result<Value> value = ValueOf(*number, TypeBeside(op, specs, i));
    if (!value.ok() && op.takes_any_number) value = ValueOf(*number, DType::kBytes);
    if (!value.ok()) return value.status();
    specs[i] = {(*value)->dtype(), Dims()};
    operands[i] = *std::move(value);
  }
  return {};
}

}  // namespace plait::kernels
