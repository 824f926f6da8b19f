#include "base/fd.h"

#include <fmt/core.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <unordered_set>

#include "base/mutex.h"

namespace plait {

std::atomic<std::uint32_t> fork_depth{0};

namespace {

struct OpenDescriptors {
  Mutex mutex;  // Held across fork.
  std::unordered_set<int> numbers PLAIT_GUARDED_BY(mutex);
};

OpenDescriptors& Registry() {
  static OpenDescriptors* const registry = [] {
    pthread_atfork([]() PLAIT_UNCHECKED { Registry().mutex.lock(); },
                   []() PLAIT_UNCHECKED { Registry().mutex.unlock(); },
                   []() PLAIT_UNCHECKED {
                     for (const int number : Registry().numbers) close(number);
                     Registry().numbers.clear();
                     fork_depth.fetch_add(1, std::memory_order_relaxed);
                     Registry().mutex.unlock();
                   });
    return new OpenDescriptors;  // Threads may outlive static destructors.
  }();
  return *registry;
}

}  // namespace

Status SystemError(std::string_view what) {
  const int error = errno;
  const bool descriptors = error == EMFILE || error == ENFILE;
  const bool exhausted = descriptors || error == ENOMEM || error == ENOSPC || error == ENOBUFS;
  Status status(exhausted ? Code::kResourceExhausted : Code::kUnavailable,
                fmt::format("{}: {}{}", what, std::generic_category().message(error),
                            descriptors ? " (raise the descriptor limit with `ulimit -n`)" : ""));
  errno = error;
  return status;
}

Fd::Fd(int number) : number_(number), fork_depth_(fork_depth.load(std::memory_order_relaxed)) {}

Fd::Fd(Fd&& other) noexcept
    : number_(std::exchange(other.number_, -1)), fork_depth_(other.fork_depth_) {}

Fd& Fd::operator=(Fd&& other) noexcept {
  Fd taken(std::move(other));
  std::swap(number_, taken.number_);
  std::swap(fork_depth_, taken.fork_depth_);
  return *this;
}

Fd::~Fd() {
  if (number_ < 0 || fork_depth_ != fork_depth.load(std::memory_order_relaxed)) return;
  const MutexLock lock(Registry().mutex);
  Registry().numbers.erase(number_);
  close(number_);
}

Result<Fd> Fd::Open(std::string_view what, const std::function<int()>& open) {
  const MutexLock lock(Registry().mutex);
  const int number = open();
  if (number < 0) return SystemError(what);
  Registry().numbers.insert(number);
  return Fd(number);
}

Fd Fd::Adopt(int number) {
  const MutexLock lock(Registry().mutex);
  Registry().numbers.insert(number);
  return Fd(number);
}

void Fd::PrepareForFork() { Registry(); }

Result<Doorbell> Doorbell::Create() {
  Result<Fd> fd =
      Fd::Open("cannot create an eventfd", [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  if (!fd.ok()) return fd.status();
  return Doorbell(*std::move(fd));
}

void Doorbell::Ring() const { eventfd_write(fd_.get(), 1); }

void Doorbell::Clear() const {
  eventfd_t rings = 0;
  eventfd_read(fd_.get(), &rings);
}

}  // namespace plait
