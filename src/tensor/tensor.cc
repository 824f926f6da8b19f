#include "plait/tensor.h"

#include <fmt/format.h>

#include <algorithm>

#include "tensor/mapped_heap.h"
#include "tensor/shape.h"

namespace plait {
namespace {

// Far above any machine's memory, and low enough that sizes times ranks cannot overflow unseen.
constexpr std::uint64_t kMostBytes = std::uint64_t{1} << 46;
constexpr std::size_t kMostAxes = 64;  // As in NumPy. An opaque type has one more, for its bytes.

bool RowMajor(DType dtype, const Dims& shape, const Dims& strides) {
  auto expected = static_cast<std::int64_t>(SizeOf(dtype));
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

}  // namespace

Result<std::size_t> CountElements(DType dtype, const Dims& shape) {
  const auto invalid = [&](std::string_view why) {
    return Status(Code::kInvalidArgument, fmt::format("the shape {} {}", shape.ToString(), why));
  };
  if (static_cast<int>(dtype) >= kDTypeCount) {
    return Status(Code::kInvalidArgument,
                  fmt::format("there is no element type number {}", static_cast<int>(dtype)));
  }
  if (shape.size() > kMostAxes + (dtype == DType::kBytes ? 1 : 0))
    return invalid("has more than 64 axes");
  std::uint64_t count = 1;
  bool overflow = false;
  bool empty = false;
  for (const std::int64_t size : shape) {
    if (size < 0) return invalid("has a negative size");
    empty |= size == 0;
    overflow |= __builtin_mul_overflow(count, static_cast<std::uint64_t>(size), &count);
  }
  if (empty) return std::size_t{0};
  if (overflow || count > kMostBytes || count * SizeOf(dtype) > kMostBytes) {
    return invalid("is above the limit of 64 TiB");
  }
  return count;
}

Dims::Dims(std::span<const std::int64_t> values) {
  for (const std::int64_t value : values) push_back(value);
}

void Dims::push_back(std::int64_t value) {
  if (size_ < kInline) {
    few_[size_] = value;
  } else {
    if (size_ == kInline) many_.assign(few_, few_ + kInline);
    many_.push_back(value);
  }
  ++size_;
}

bool Dims::operator==(const Dims& other) const { return std::ranges::equal(*this, other); }

std::string Dims::ToString() const {
  return fmt::format("({}{})", fmt::join(begin(), end(), ", "), size_ == 1 ? "," : "");
}

Tensor::Tensor(void* data, DType dtype, Dims shape, Dims byte_strides, std::shared_ptr<void> owner)
    : data_(static_cast<std::byte*>(data)),
      dtype_(dtype),
      shape_(std::move(shape)),
      owner_(std::move(owner)) {
  status_ = Check(byte_strides);
  if (!status_.ok()) {
    count_ = 0;
    dtype_ = DType::kBytes;
  } else if (count_ > 0 && !byte_strides.empty() && !RowMajor(dtype_, shape_, byte_strides)) {
    strides_ = std::move(byte_strides);
  }
}

Status Tensor::Check(const Dims& byte_strides) {
  const Result<std::size_t> count = CountElements(dtype_, shape_);
  if (!count.ok()) return count.status();
  count_ = *count;
  if (!byte_strides.empty() && byte_strides.size() != shape_.size()) {
    return {Code::kInvalidArgument, fmt::format("the strides {} do not fit the shape {}",
                                                byte_strides.ToString(), shape_.ToString())};
  }
  if (data_ == nullptr && count_ > 0) {
    return {Code::kInvalidArgument, "the tensor has elements but a null pointer"};
  }
  return {};
}

Result<Tensor> Tensor::Empty(DType dtype, const Dims& shape) {
  const Result<std::size_t> count = CountElements(dtype, shape);
  if (!count.ok()) return count.status();
  const Result<std::shared_ptr<void>> memory = MappedHeap::Get().Allocate(*count * SizeOf(dtype));
  if (!memory.ok()) return memory.status();
  return Tensor(memory->get(), dtype, shape, {}, *memory);
}

}  // namespace plait
