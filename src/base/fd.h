// File descriptors that close themselves, and that a forked child does not keep.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string_view>

#include "plait/status.h"

namespace plait {

// How many forks lie between the process that loaded the library and this one. An object that
// finds another number than at its creation was inherited, without its threads and descriptors.
extern std::atomic<std::uint32_t> fork_depth;  // Publishes nothing.

// The error that errno stands for, after `what` failed.
Status SystemError(std::string_view what);

// Owns a descriptor. A forked child closes them all: if it kept a socket open, its dead parent
// would look alive.
class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept;
  Fd& operator=(Fd&& other) noexcept;
  ~Fd();

  // Runs `open`, which returns a close-on-exec descriptor or -1, with forks held off. On failure
  // errno is still what `open` left.
  static Result<Fd> Open(std::string_view what, const std::function<int()>& open);
  static Fd Adopt(int number);
  // Registers the fork handlers, as the first descriptor would.
  static void PrepareForFork();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  explicit Fd(int number);
  int number_ = -1;
  std::uint32_t fork_depth_ = 0;
};

// A counter that one side rings and another polls for input: an eventfd.
class Doorbell {
 public:
  static Result<Doorbell> Create();
  explicit Doorbell(Fd fd) : fd_(std::move(fd)) {}

  void Ring() const;
  void Clear() const;
  int fd() const { return fd_.get(); }

 private:
  Fd fd_;
};

}  // namespace plait
