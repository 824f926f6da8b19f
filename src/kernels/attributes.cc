#include "plait/attributes.h"

#include <array>

#include "base/wording.h"
#include "plait/kernel.h"

namespace plait {

std::string Spec::ToString() const {
  return fmt::format("{}{} {}", variable ? "a variable of " : "", Name(dtype),
                     shape ? shape->ToString() : "of any shape");
}

const Attribute* Attributes::Find(std::string_view name) const {
  for (const auto& [known, value] : entries_) {
    if (known == name) return &value;
  }
  return nullptr;
}

template <typename T>
Result<T> Attributes::Get(std::string_view name, std::optional<T> fallback) const {
  constexpr std::array kKinds = {"a whole number", "a number", "true or false",
                                 "a string",       "a type",   "a list of whole numbers"};
  const Attribute* value = Find(name);
  if (value == nullptr) {
    if (fallback) return *std::move(fallback);
    return Invalid("the attribute \"{}\" is missing", name);
  }
  if (const T* exact = std::get_if<T>(value)) return *exact;
  if (const auto* whole = std::get_if<std::int64_t>(value)) {
    if constexpr (std::is_same_v<T, double>) return static_cast<double>(*whole);
    if constexpr (std::is_same_v<T, Ints>) return Ints{*whole};
  }
  if constexpr (std::is_same_v<T, DType>) {
    if (const auto* text = std::get_if<std::string>(value)) return ParseDType(*text);
  }
  return Invalid("the attribute \"{}\" must be {}, but is {}", name,
                 kKinds.at(Attribute(std::in_place_type<T>).index()), kKinds.at(value->index()));
}

template Result<std::int64_t> Attributes::Get(std::string_view, std::optional<std::int64_t>) const;
template Result<double> Attributes::Get(std::string_view, std::optional<double>) const;
template Result<bool> Attributes::Get(std::string_view, std::optional<bool>) const;
template Result<std::string> Attributes::Get(std::string_view, std::optional<std::string>) const;
template Result<DType> Attributes::Get(std::string_view, std::optional<DType>) const;
template Result<Ints> Attributes::Get(std::string_view, std::optional<Ints>) const;

}  // namespace plait
