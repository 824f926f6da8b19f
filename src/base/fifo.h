// A queue that keeps its memory. std::deque allocates as it moves, even at a constant length.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace plait {

template <typename T>
class Fifo {
 public:
  bool empty() const { return size_ == 0; }
  std::size_t size() const { return size_; }
  T& operator[](std::size_t index) { return slots_[(head_ + index) & (slots_.size() - 1)]; }
  const T& operator[](std::size_t index) const {
    return slots_[(head_ + index) & (slots_.size() - 1)];
  }
  T& front() { return slots_[head_]; }
  const T& front() const { return slots_[head_]; }

  void Push(T value) {
    if (size_ == slots_.size()) Grow();
    (*this)[size_++] = std::move(value);
  }

  T Pop() {
    T value = std::move(front());
    head_ = (head_ + 1) & (slots_.size() - 1);
    --size_;
    return value;
  }

  // It moves the elements on whichever side has fewer.
  void Erase(std::size_t index) {
    if (index < size_ / 2) {
      for (; index > 0; --index) (*this)[index] = std::move((*this)[index - 1]);
      Pop();
      return;
    }
    for (--size_; index < size_; ++index) (*this)[index] = std::move((*this)[index + 1]);
  }

  // Visits each element once, in order, and drops those for which `take` returns true.
  template <typename Take>
  void RemoveIf(Take take) {
    for (std::size_t left = size_; left > 0; --left) {
      T value = Pop();
      if (!take(value)) Push(std::move(value));
    }
  }

 private:
  void Grow() {
    std::vector<T> grown(slots_.empty() ? 4 : slots_.size() * 2);
    for (std::size_t i = 0; i < size_; ++i) grown[i] = std::move((*this)[i]);
    slots_ = std::move(grown);
    head_ = 0;
  }

  std::vector<T> slots_;  // A power of two of them.
  std::size_t head_ = 0;
  std::size_t size_ = 0;
};

}  // namespace plait
