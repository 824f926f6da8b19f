// The traces of a job, on one clock.
#pragma once

#include <string>
#include <vector>

#include "base/tracer.h"

namespace plait::cli {

struct Trace {
  // Fails for a file that is no trace.
  static Result<Trace> Read(const std::string& path);

  std::string name;
  std::string clock;
  std::uint64_t lost = 0;  // Spans that have been overwritten.
  std::int64_t wall_clock_lead = 0;
  std::vector<Span> spans;  // In the order of their beginning.
};

std::string NameOf(const Span& span);

struct Place {
  std::size_t trace;
  Span* span;
};

class Timeline {
 public:
  // Aligns the clocks.
  explicit Timeline(std::vector<Trace> traces);
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;

  const std::vector<Trace>& traces() const { return traces_; }
  // Each is a send and its receive.
  const std::vector<std::pair<Place, Place>>& transfers() const { return transfers_; }
  std::int64_t first() const { return first_; }
  // That of a span that never ended is the end of the whole.
  std::int64_t EndOf(const Span& span) const { return span.end != 0 ? span.end : last_; }

  // Who kept the others waiting in collectives, and for how long; a line for each.
  std::string Culprits() const;

 private:
  void Match();
  void Align();

  std::vector<Trace> traces_;
  std::vector<std::vector<Place>> collectives_;  // Each call, on all ranks that made it.
  std::vector<std::pair<Place, Place>> transfers_;
  std::vector<std::pair<Place, Place>> ops_;  // On the client, and on a worker.
  std::int64_t first_ = 0;
  std::int64_t last_ = 0;
};

}  // namespace plait::cli
