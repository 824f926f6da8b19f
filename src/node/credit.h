// Flow control for what is sent before its receiver has asked for it: a group's small sends, and
// the values that a worker pushes. The receiver keeps at most a window of that from one sender.
#pragma once

#include <cstdint>
#include <utility>

namespace plait {

// The sender's account.
template <std::uint64_t kWindow>
class Credit {
 public:
  // Both return false, and do nothing, for more than there is.
  bool Spend(std::uint64_t bytes) {
    if (bytes > kWindow - spent_) return false;
    spent_ += bytes;
    return true;
  }
  bool Regain(std::uint64_t bytes) {
    if (bytes > spent_) return false;
    spent_ -= bytes;
    return true;
  }

 private:
  std::uint64_t spent_ = 0;
};

// The receiver's account: what it has freed, of which the sender has yet to hear.
class Refund {
 public:
  // Returns whether it is now worth a message.
  bool Add(std::uint64_t bytes) { return (owed_ += bytes) >= 1 << 20; }
  std::uint64_t Take() { return std::exchange(owed_, 0); }

 private:
  std::uint64_t owed_ = 0;
};

}  // namespace plait
