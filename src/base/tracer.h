// The trace of one rank, worker or client: a ring of spans in a file. docs/wire.md has its format.
//
// The file is mapped, and a span is written as it begins and again as it ends. So the trace has a
// fixed size, and a process that is killed leaves one that shows what it was doing.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/mutex.h"
#include "plait/future.h"

namespace plait {

struct Span {
  // The numbers are stored, so new kinds go at the end.
  enum class Kind : std::uint8_t {
    kCollective,
    kKeyedCollective,
    kSend,
    kReceive,
    kOp,
    kCall,
    kNode,
    kRequest,  // A Python call, on its caller.
    kService,  // The same on the worker that runs it.
  };

  std::uint64_t serial = 0;  // From 1.
  // In nanoseconds of the monotonic clock. The last two are 0 until they have come.
  std::int64_t start = 0;
  std::int64_t met = 0;  // When a group's call had found the other ranks.
  std::int64_t end = 0;
  std::uint64_t scope = 0;  // The group, or the client's context.
  // The call's number or the hash of its key; an op's id, which for a function is that of its step.
  std::uint64_t step = 0;
  std::uint64_t flow = 0;  // The same for a send and its receive.
  std::uint64_t bytes = 0;
  Kind kind = Kind::kOp;
  Code code = Code::kOk;
  std::array<char, 62> name = {};  // Cut off, or padded with zeros.
};
static_assert(sizeof(Span) == 128);

struct TraceHeader {
  static constexpr std::array<char, 8> kMagic = {'p', 'l', 'a', 'i', 't', 't', 'r', '1'};

  std::array<char, 8> magic = kMagic;
  std::uint64_t spans = 0;  // That have begun. Number n is in place (n - 1) % capacity.
  std::uint64_t capacity = 0;
  std::int64_t wall_clock_lead = 0;  // Over the monotonic clock.
  std::array<char, 96> clock = {};   // The same in processes whose monotonic clocks are.
  std::array<char, 128> name = {};
};
static_assert(sizeof(TraceHeader) == 256);

// Thread-safe. Whoever traces holds a pointer, which is null while tracing is off.
class Tracer {
 public:
  static constexpr std::size_t kCapacity = 1 << 17;

  // Null for an empty `folder`. A process has one for each name, which it keeps to its end.
  static Result<Tracer*> Open(const std::string& folder, const std::string& name);

  static std::int64_t Stamp(TimePoint time) { return time.time_since_epoch().count(); }

  // Gives its serial number. Unless the span has a start, that is now.
  std::uint64_t Begin(Span span, std::string_view name);
  // These two do nothing to a span that has been overwritten.
  void Meet(std::uint64_t serial);
  void End(std::uint64_t serial, const Status& outcome, std::uint64_t bytes = 0,
           std::uint64_t flow = 0);

 private:
  explicit Tracer(TraceHeader* header)
      : header_(*header), spans_(reinterpret_cast<Span*>(header + 1), kCapacity) {}

  Mutex mutex_;
  TraceHeader& header_;
  const std::span<Span> spans_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait
