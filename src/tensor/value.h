// What flows between ops: a counted reference to a row-major tensor, or to a variable.
#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "base/mutex.h"
#include "plait/accelerator.h"

namespace plait {

// How much memory a task's values take, against a limit. Thread-safe.
class Ledger {
 public:
  explicit Ledger(std::size_t limit) : limit_(limit) {}

  Status Charge(std::size_t bytes);
  void Refund(std::size_t bytes) { bytes_.fetch_sub(bytes, std::memory_order_relaxed); }
  std::size_t bytes() const { return bytes_.load(std::memory_order_relaxed); }
  std::size_t limit() const { return limit_; }
  // What of that is kept for clients, rather than for work under way.
  std::size_t pinned() const { return pinned_.load(std::memory_order_relaxed); }
  void Pin(std::size_t bytes) { pinned_.fetch_add(bytes, std::memory_order_relaxed); }
  void Unpin(std::size_t bytes) { pinned_.fetch_sub(bytes, std::memory_order_relaxed); }

 private:
  const std::size_t limit_;
  std::atomic<std::size_t> bytes_{0};   // Publishes nothing.
  std::atomic<std::size_t> pinned_{0};  // Nor does this.
};

// The memory of the host, or of this process's control group if that has less.
std::size_t AvailableMemory();

struct Cell;

// The elements never change while anybody else holds them, so a copy is a snapshot. An empty value
// is a dead one. Copies may be used on different threads.
class Value {
  struct Block;

 public:
  // Marks the elements in their ledger as kept for a client, rather than for work under way. They
  // count once, however many pins and views they have. The value must outlive it.
  class Pin {
   public:
    explicit Pin(const Value& value);
    Pin(const Pin&) = delete;
    Pin& operator=(const Pin&) = delete;
    ~Pin();

   private:
    Block* block_;
    std::shared_ptr<Ledger> ledger_;
    std::size_t bytes_;
  };

  Value() = default;
  Value(const Value& other) noexcept : block_(other.block_) {
    if (block_ != nullptr) block_->references.fetch_add(1, std::memory_order_relaxed);
  }
  Value(Value&& other) noexcept : block_(std::exchange(other.block_, nullptr)) {}
  Value& operator=(Value other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }
  ~Value() {
    if (block_ != nullptr && block_->references.fetch_sub(1, std::memory_order_acq_rel) == 1) {
      Destroy(block_);
    }
  }

  // `ledger` may be null. The elements are uninitialised, and aligned to 16 bytes, or to 64 from
  // 1 KiB on.
  static Result<Value> Allocate(const std::shared_ptr<Ledger>& ledger, DType dtype,
                                const Dims& shape, Accelerator* accelerator = nullptr);
  // In host memory. It waits for a tensor that is on an accelerator.
  static Result<Value> Copy(const std::shared_ptr<Ledger>& ledger, const Tensor& tensor);
  // Without a copy. The tensor must be row-major, and keep its memory alive.
  static Result<Value> Adopt(const std::shared_ptr<Ledger>& ledger, Tensor tensor);
  static Value Variable(Value initial);

  // The elements from `first` on, in another shape, which must fit.
  Value View(std::size_t first, const Dims& shape) const;
  // A tensor that keeps the elements alive.
  Tensor Share() const;

  explicit operator bool() const { return block_ != nullptr; }
  // Those of a variable have no elements, and only say which memory it is in.
  const Tensor& operator*() const { return block_->tensor; }
  const Tensor* operator->() const { return &block_->tensor; }
  Cell* variable() const { return block_->cell; }

  // Whether the holder of this reference may overwrite the elements.
  bool unique() const {
    return block_->references.load(std::memory_order_acquire) == 1 && block_->base == nullptr;
  }
  bool charged() const {
    return (block_->base != nullptr ? block_->base : block_)->ledger != nullptr;
  }

 private:
  struct alignas(16) Block {
    Tensor tensor;
    std::atomic<std::uint32_t> references{1};  // The last release publishes all uses.
    std::atomic<std::uint32_t> pins{0};        // Publishes nothing.
    bool adopted = false;                      // The tensor's owner frees the elements.
    Block* base = nullptr;                     // Of a view, which holds one reference to it.
    Cell* cell = nullptr;
    std::shared_ptr<Ledger> ledger;
  };

  explicit Value(Block* block) : block_(block) {}
  static void Destroy(Block* block);

  Block* block_ = nullptr;
};

// Where values are kept: an accelerator, or with none the host, and the ledger of that memory.
struct Memory {
  // A lone bool decides a branch or stands for a control edge, which the host must see.
  static bool StaysOnHost(DType dtype, std::size_t count) {
    return dtype == DType::kBool && count <= 1;
  }

  Result<Value> Allocate(DType dtype, const Dims& shape) const {
    return Value::Allocate(ledger, dtype, shape, accelerator);
  }
  // A dead value counts as being anywhere.
  bool Holds(const Value& value) const { return !value || value->accelerator() == accelerator; }
  // Replaces the value, unless this holds it, by a copy that is whole once the future is ready. The
  // copying keeps both alive.
  Future<> Bring(Value& value) const;

  std::shared_ptr<Ledger> ledger;
  Accelerator* accelerator = nullptr;
};

// A variable. Its type and shape never change.
struct Cell {
  Value Read() {
    const MutexLock lock(mutex);
    return current;
  }

  // A client's uses are ordered before they run, so it is contended only where clients share it.
  Mutex mutex;
  Value current PLAIT_GUARDED_BY(mutex);
  std::atomic<bool> dropped{false};  // Said of one that had a name. It publishes nothing.
};

}  // namespace plait
