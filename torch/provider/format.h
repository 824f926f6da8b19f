// How a call of one of PyTorch's ops is written down. docs/wire.md describes it.
//
// A worker holds only storages. Whatever views them is the client's business, and comes with each
// call. So views cost no message, and what aliases what is never in doubt.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/version.h>

#include <array>
#include <cstring>
#include <span>
#include <string>

#include "plait/tensor.h"

namespace plait::aten {

using Release = std::array<std::uint16_t, 3>;
inline constexpr Release kRelease = {TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR, TORCH_VERSION_PATCH};

// Of a call.
inline constexpr std::uint8_t kDescribes = 1;  // Its first output says what the others are.
inline constexpr std::uint8_t kDraws = 2;      // A generator's state goes in, and comes out.
inline constexpr std::uint8_t kHasSlots = 4;   // Its last input holds the numbers that vary.
// It runs under autocast to that type, which bears on the ops that its kernel calls.
inline constexpr std::uint8_t kCastsToBFloat16 = 8;
inline constexpr std::uint8_t kCastsToHalf = 16;
// Of a storage.
inline constexpr std::uint8_t kHeld = 1;  // It is an input. Any other is uninitialised.
inline constexpr std::uint8_t kWritten = 2;

enum class Tag : std::uint8_t {
  kNone,
  kBool,
  kInt,
  kReal,
  kComplex,
  kText,
  kList,
  kTensor,
  kDevice,
  kBoolSlot,
  kIntSlot,
  kRealSlot,
};

// How a tensor views its storage.
struct Layout {
  static Layout Of(const at::Tensor& tensor) {
    TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
                "a remote tensor cannot be sparse, nested or quantized");
    return {tensor.scalar_type(),
            tensor.is_conj(),
            tensor.is_neg(),
            tensor.storage_offset(),
            {tensor.sizes().begin(), tensor.sizes().end()},
            {tensor.strides().begin(), tensor.strides().end()}};
  }

  // For a storage of its own with no gaps. The axes keep their order in memory if they can.
  static Layout Packed(const at::Tensor& tensor) {
    Layout layout = Of(tensor);
    layout.conjugate = layout.negative = false;
    layout.offset = 0;
    if (tensor.is_non_overlapping_and_dense()) return layout;
    const std::vector<std::int64_t> dense = at::infer_dense_strides(layout.sizes, layout.strides);
    layout.strides.assign(dense.begin(), dense.end());
    return layout;
  }

  // The bytes of storage that it needs.
  std::size_t Extent() const {
    return at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype), offset);
  }

  // Whether both put every element in the same place.
  bool Matches(const Layout& other) const {
    if (dtype != other.dtype || sizes != other.sizes) return false;
    if (Extent() == 0) return true;
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      if (sizes[axis] > 1 && strides[axis] != other.strides[axis]) return false;
    }
    return offset == other.offset && conjugate == other.conjugate && negative == other.negative;
  }

  at::Tensor View(c10::Storage storage) const {
    TORCH_CHECK(Extent() <= storage.nbytes(), "a tensor of size ", c10::IntArrayRef(sizes),
                " does not fit its storage of ", storage.nbytes(), " bytes");
    const c10::DispatchKeySet keys(
        c10::computeDispatchKey(c10::kByte, c10::kStrided, storage.device()));
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                                 c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    if (conjugate) tensor._set_conj(true);
    if (negative) tensor._set_neg(true);
    return tensor;
  }

  c10::ScalarType dtype = c10::ScalarType::Byte;
  bool conjugate = false;
  bool negative = false;
  std::int64_t offset = 0;
  c10::DimVector sizes;
  c10::DimVector strides;
};

// Some bytes of a storage in this process, which the result keeps alive.
inline Tensor BytesOf(const c10::Storage& storage, std::size_t offset, std::size_t bytes) {
  auto* data = static_cast<std::byte*>(const_cast<void*>(storage.data()));
  return {bytes == 0 ? data : data + offset,
          DType::kUInt8,
          {static_cast<std::int64_t>(bytes)},
          {},
          std::make_shared<c10::Storage>(storage)};
}

// Visits the tensors of a value that are defined.
template <typename Visit>
void ForEachTensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) ForEachTensor(element, visit);
  }
}

class Writer {
 public:
  Writer() { bytes_.reserve(256); }

  template <typename T>
  Writer& Put(T value) {
    static_assert(std::is_trivially_copyable_v<T>);
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the key of a cache may hold a pointer.
    return PutRaw({reinterpret_cast<const char*>(&value), sizeof(T)});
  }
  Writer& PutRaw(std::string_view bytes) {
    bytes_ += bytes;
    return *this;
  }
  Writer& PutCount(std::size_t count) { return Put(static_cast<std::uint32_t>(count)); }
  Writer& PutText(std::string_view text) { return PutCount(text.size()).PutRaw(text); }

  Writer& PutLayout(const Layout& layout) {
    Put(layout.dtype).Put<std::uint8_t>(layout.conjugate + 2 * layout.negative);
    PutCount(layout.sizes.size()).Put(layout.offset);
    for (const std::int64_t size : layout.sizes) Put(size);
    for (const std::int64_t stride : layout.strides) Put(stride);
    return *this;
  }
  Writer& PutTensor(std::size_t storage, const Layout& layout) {
    return Put(Tag::kTensor).PutCount(storage).PutLayout(layout);
  }

  // `tensor` writes each tensor that is defined. A generator is left to the worker.
  template <typename OnTensor>
  void PutValue(const c10::IValue& value, const OnTensor& tensor) {
    if (value.isTensor() && value.toTensor().defined()) {
      tensor(value.toTensor());
    } else if (value.isTensor() || value.isNone() || value.isGenerator()) {
      Put(Tag::kNone);
    } else if (value.isList()) {
      Put(Tag::kList).PutCount(value.toListRef().size());
      for (const c10::IValue& element : value.toListRef()) PutValue(element, tensor);
    } else if (value.isString()) {
      Put(Tag::kText).PutText(value.toStringView());
    } else if (value.isDevice()) {
      Put(Tag::kDevice);
    } else {
      TORCH_CHECK(value.isScalar(), "a ", value.tagKind(), " cannot be sent to a worker");
      PutNumber(value.toScalar());
    }
  }

  void PutNumber(const c10::Scalar& number) {
    if (number.isBoolean()) {
      Put(Tag::kBool).Put(number.toBool());
    } else if (number.isComplex()) {
      Put(Tag::kComplex).Put(number.toComplexDouble());
    } else if (number.isFloatingPoint()) {
      Put(Tag::kReal).Put(number.toDouble());
    } else {
      Put(Tag::kInt).Put(number.toLong());
    }
  }

  std::string& bytes() { return bytes_; }

 private:
  std::string bytes_;
};

// Throws at the first thing that is wrong.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  void UseSlots(std::span<const std::int64_t> slots) { slots_ = slots; }

  std::string_view GetRaw(std::size_t size) {
    Require(size <= rest_.size());
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }
  template <typename T>
  T Get() {
    T value;
    GetRaw(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
  // Of things that follow.
  std::size_t GetCount() {
    const std::size_t count = Get<std::uint32_t>();
    Require(count <= rest_.size());
    return count;
  }
  std::string_view GetText() { return GetRaw(GetCount()); }

  // One that is negative names a slot.
  std::int64_t GetSize() {
    const auto written = Get<std::int64_t>();
    const std::int64_t size = written >= 0 ? written : Slot(~written);
    Require(size >= 0);
    return size;
  }

  Layout GetLayout() {
    const auto type = Get<std::uint8_t>();
    const auto flags = Get<std::uint8_t>();
    Require(type < c10::NumScalarTypes);
    const std::size_t axes = GetCount();
    Layout layout = {static_cast<c10::ScalarType>(type), (flags & 1) != 0, (flags & 2) != 0,
                     GetSize()};
    for (std::size_t axis = 0; axis < axes; ++axis) layout.sizes.push_back(GetSize());
    for (std::size_t axis = 0; axis < axes; ++axis) layout.strides.push_back(GetSize());
    return layout;
  }

  // What follows any tag but those of lists and tensors.
  c10::IValue GetPlain(Tag tag) {
    switch (tag) {
      case Tag::kNone:
        return {};
      case Tag::kBool:
        return Get<std::uint8_t>() != 0;
      case Tag::kInt:
        return Get<std::int64_t>();
      case Tag::kReal:
        return Get<double>();
      case Tag::kComplex:
        return Get<c10::complex<double>>();
      case Tag::kText:
        return std::string(GetText());
      case Tag::kDevice:
        return c10::Device(c10::kCPU);
      case Tag::kBoolSlot:
        return Slot(Get<std::uint32_t>()) != 0;
      case Tag::kIntSlot:
        return Slot(Get<std::uint32_t>());
      case Tag::kRealSlot:
        return std::bit_cast<double>(Slot(Get<std::uint32_t>()));
      default:
        Require(false);
        return {};
    }
  }

  // `tensor` makes one of the number of its storage and its layout.
  template <typename OnTensor>
  c10::IValue GetValue(const c10::TypePtr& declared, const OnTensor& tensor) {
    const auto tag = Get<Tag>();
    const auto* optional = declared->castRaw<c10::OptionalType>();
    if (optional != nullptr && tag == Tag::kNone) return {};
    const c10::TypePtr& type = optional != nullptr ? optional->getElementType() : declared;
    if (tag == Tag::kTensor) {
      Require(type->kind() == c10::TypeKind::TensorType);
      const std::size_t storage = Get<std::uint32_t>();
      return tensor(storage, GetLayout());
    }
    if (tag != Tag::kList) return Convert(GetPlain(tag), *type);
    const auto* list = type->castRaw<c10::ListType>();
    Require(list != nullptr);
    c10::impl::GenericList elements(list->getElementType());
    for (std::size_t left = GetCount(); left > 0; --left) {
      elements.push_back(GetValue(list->getElementType(), tensor));
    }
    return elements;
  }

  static void Require(bool holds) { TORCH_CHECK(holds, "the call is malformed"); }

 private:
  std::int64_t Slot(std::uint64_t index) const {
    Require(index < slots_.size());
    return slots_[index];
  }

  static c10::IValue Convert(c10::IValue value, const c10::Type& type);

  std::string_view rest_;
  std::span<const std::int64_t> slots_;
};

inline c10::IValue Reader::Convert(c10::IValue value, const c10::Type& type) {
  switch (type.kind()) {
    case c10::TypeKind::TensorType: {
      if (value.isNone()) return at::Tensor();
      // As in `x + 1`. It has less say in the result's type than a tensor would.
      const c10::Scalar number = value.toScalar();
      at::Tensor wrapped = at::detail::scalar_tensor_static(number, number.type(), at::kCPU);
      wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
      return wrapped;
    }
    case c10::TypeKind::FloatType:
      return value.toScalar().toDouble();
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
      return value.toScalar().toLong();
    case c10::TypeKind::BoolType:
      return value.toScalar().toBool();
    default:
      return value;  // A kernel checks the kind of each argument as it unboxes it.
  }
}

}  // namespace plait::aten
