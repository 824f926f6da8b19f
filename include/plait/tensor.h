// A typed view of memory: the host's, or an accelerator's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plait/dtype.h"
#include "plait/status.h"

namespace plait {

class Accelerator;

// The sizes or strides of a tensor's axes. Up to six need no allocation.
class Dims {
 public:
  Dims() = default;
  Dims(std::span<const std::int64_t> values);
  Dims(std::initializer_list<std::int64_t> values)
      : Dims(std::span(values.begin(), values.end())) {}

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const std::int64_t* begin() const { return size_ <= kInline ? few_ : many_.data(); }
  const std::int64_t* end() const { return begin() + size_; }
  std::int64_t operator[](std::size_t axis) const { return begin()[axis]; }
  void push_back(std::int64_t value);

  bool operator==(const Dims& other) const;
  std::string ToString() const;  // "(2, 3)"

 private:
  static constexpr std::size_t kInline = 6;
  std::size_t size_ = 0;
  std::int64_t few_[kInline] = {};
  std::vector<std::int64_t> many_;
};

// Copies share the memory, and `const` describes the view, not the elements. A tensor keeps its
// memory alive only if it has an owner. One built from impossible arguments carries an error in
// status(), which any call that is given it returns.
class Tensor {
 public:
  Tensor() = default;  // No elements.

  // Views memory that exists. `byte_strides` may be negative or unaligned; empty means row-major.
  Tensor(void* data, DType dtype, Dims shape, Dims byte_strides = {},
         std::shared_ptr<void> owner = nullptr);

  // Views a vector, array or span, read-only if its elements are const.
  template <std::ranges::contiguous_range Range>
  static Tensor Of(Range&& range) {
    using Element = std::remove_reference_t<std::ranges::range_reference_t<Range>>;
    using Plain = std::remove_cv_t<Element>;
    static_assert(std::is_trivially_copyable_v<Plain>);
    static_assert(std::ranges::borrowed_range<Range>,
                  "the elements would be gone before their use");
    constexpr DType kType = DTypeOf<Plain>();
    const std::size_t count = std::ranges::size(range) * (sizeof(Plain) / SizeOf(kType));
    Tensor tensor(const_cast<Plain*>(std::ranges::data(range)), kType,
                  {static_cast<std::int64_t>(count)});
    tensor.read_only_ = std::is_const_v<Element>;
    return tensor;
  }

  // Uninitialised memory that ranks on this host map, so that collectives read it in place.
  // A forked child shares it with its parent.
  static Result<Tensor> Empty(DType dtype, const Dims& shape);

  void set_read_only() { read_only_ = true; }
  // What a kBytes tensor really holds. Ranks must agree on it, and errors show it.
  void set_type_name(std::string name) { type_name_ = std::move(name); }
  // Says that the memory is an accelerator's. With a `stream`, a call that is given the tensor
  // first waits for all that is then on that stream: for CUDA a cudaStream_t, of which null is the
  // default. When the call has ended, so has its work on the device.
  void set_accelerator(Accelerator* accelerator, std::optional<void*> stream = std::nullopt) {
    accelerator_ = accelerator;
    stream_ = accelerator != nullptr ? stream : std::nullopt;
  }

  const Status& status() const { return status_; }
  std::byte* data() const { return data_; }
  DType dtype() const { return dtype_; }
  std::string_view type_name() const { return type_name_.empty() ? Name(dtype_) : type_name_; }
  const Dims& shape() const { return shape_; }
  // Empty if contiguous().
  const Dims& byte_strides() const { return strides_; }
  std::size_t count() const { return count_; }
  std::size_t bytes() const { return count_ * SizeOf(dtype_); }
  bool read_only() const { return read_only_; }
  Accelerator* accelerator() const { return accelerator_; }  // Null for host memory.
  std::optional<void*> stream() const { return stream_; }
  // Row-major with no gaps.
  bool contiguous() const { return strides_.empty(); }

  // The elements of a contiguous tensor in host memory.
  template <typename T>
  std::span<T> elements() const {
    return {reinterpret_cast<T*>(data_), bytes() / sizeof(T)};
  }

 private:
  Status Check(const Dims& byte_strides);

  std::byte* data_ = nullptr;
  std::size_t count_ = 0;
  DType dtype_ = DType::kBytes;
  bool read_only_ = false;
  Accelerator* accelerator_ = nullptr;
  std::optional<void*> stream_;
  Status status_;
  Dims shape_{0};
  Dims strides_;
  std::shared_ptr<void> owner_;
  std::string type_name_;
};

}  // namespace plait
