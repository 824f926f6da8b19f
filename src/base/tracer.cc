#include "base/tracer.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>

#include "base/clock.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "base/try.h"

namespace plait {
namespace {

std::int64_t Now() { return Tracer::Stamp(SystemClock().Now()); }

std::string ClockName() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat time = {};
  stat("/proc/self/ns/time", &time);
  return fmt::format("{}/{}", boot, time.st_ino);
}

Result<TraceHeader*> MakeFile(const std::string& folder, const std::string& name) {
  constexpr std::size_t kBytes = sizeof(TraceHeader) + Tracer::kCapacity * sizeof(Span);
  std::error_code ignored;  // Making the file fails too.
  std::filesystem::create_directories(folder, ignored);
  std::string stem = name.substr(name.starts_with('/') ? 1 : 0);
  std::ranges::replace_if(
      stem, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '-');
  std::string path = fmt::format("{}/{}-XXXXXX.trace", folder, stem);
  const std::string what =
      fmt::format("cannot write a trace in {}, which PLAIT_TRACE names", folder);
  PLAIT_TRY(const Fd fd, Fd::Open(what, [&] { return mkostemps(path.data(), 6, O_CLOEXEC); }));
  // A full disk would otherwise show as SIGBUS, in some later call.
  errno = posix_fallocate(fd.get(), 0, kBytes);
  void* data = errno != 0 ? MAP_FAILED
                          : mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
  if (data == MAP_FAILED) {
    const Status error = SystemError(what);
    unlink(path.c_str());
    return error;
  }
  const Duration wall = std::chrono::system_clock::now().time_since_epoch();
  auto* header = new (data)
      TraceHeader{.capacity = Tracer::kCapacity, .wall_clock_lead = wall.count() - Now()};
  std::array<char, 65> host = {};
  gethostname(host.data(), host.size() - 1);
  ClockName().copy(header->clock.data(), header->clock.size());
  fmt::format("{} (host {}, pid {})", name, host.data(), getpid())
      .copy(header->name.data(), header->name.size());
  return header;
}

}  // namespace

Result<Tracer*> Tracer::Open(const std::string& folder, const std::string& name) {
  if (folder.empty()) return static_cast<Tracer*>(nullptr);
  static Mutex mutex;  // Guards `open`, which threads may use after static destructors.
  static auto* const open = new std::map<std::tuple<pid_t, std::string, std::string>, Tracer*>;
  const MutexLock lock(mutex);
  Tracer*& tracer = (*open)[{getpid(), folder, name}];
  if (tracer == nullptr) {
    PLAIT_TRY(TraceHeader * header, MakeFile(folder, name));
    tracer = new Tracer(header);
  }
  return tracer;
}

std::uint64_t Tracer::Begin(Span span, std::string_view name) {
  if (span.start == 0) span.start = Now();
  name.copy(span.name.data(), span.name.size());
  const MutexLock lock(mutex_);
  span.serial = header_.spans + 1;
  spans_[header_.spans % kCapacity] = span;
  return header_.spans = span.serial;
}

void Tracer::Meet(std::uint64_t serial) {
  const MutexLock lock(mutex_);
  if (Span& span = spans_[(serial - 1) % kCapacity]; span.serial == serial) span.met = Now();
}

void Tracer::End(std::uint64_t serial, const Status& outcome, std::uint64_t bytes,
                 std::uint64_t flow) {
  const MutexLock lock(mutex_);
  Span& span = spans_[(serial - 1) % kCapacity];
  if (span.serial != serial) return;
  span.end = Now();
  span.code = outcome.code();
  span.bytes += bytes;
  if (flow != 0) span.flow = flow;
}

}  // namespace plait
