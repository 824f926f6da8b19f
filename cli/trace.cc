#include "trace.h"

#include <fmt/core.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/fd.h"
#include "base/try.h"
#include "base/wording.h"
#include "timeline.h"

namespace plait::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Kind = Span::Kind;

constexpr std::array<const char*, 9> kTracks = {
    "collectives", "keyed collectives", "sends",       "receives", "ops", "calls",
    "nodes",       "calls made",        "calls served"};

Result<std::vector<Trace>> ReadAll(const std::vector<std::string>& paths,
                                   const std::string& output) {
  std::set<fs::path> files;
  std::error_code ignored;  // Reading then says what is wrong.
  for (const std::string& path : paths) {
    if (!fs::is_directory(path, ignored)) files.insert(fs::path(path).lexically_normal());
    for (const fs::directory_entry& entry : fs::directory_iterator(path, ignored)) {
      if (entry.path().extension() == ".trace") files.insert(entry.path().lexically_normal());
    }
  }
  if (files.empty()) return Invalid("there is no file *.trace in {}", paths[0]);
  std::vector<Trace> traces;
  for (const fs::path& file : files) {
    if (fs::equivalent(file, output, ignored))
      return Invalid("the output would overwrite {}", file.string());
    PLAIT_TRY(traces.emplace_back(), Trace::Read(file));
  }
  return traces;
}

class Writer {
 public:
  Writer(const Timeline& timeline, std::ostream& out) : timeline_(timeline), out_(out) {}

  void Write() {
    out_ << R"({"displayTimeUnit": "ns", "traceEvents": [)";
    for (std::size_t trace = 0; trace < timeline_.traces().size(); ++trace) WriteProcess(trace);
    for (int id = 1; const auto& [send, receive] : timeline_.transfers()) {
      // A viewer ties each end to the slice that holds its time, and wants them in order.
      const std::int64_t arrival = receive.span->kind == Kind::kService
                                       ? receive.span->start
                                       : std::max(receive.span->start, receive.span->end - 1);
      for (const auto& [place, phase, time] :
           {std::tuple(send, "s", send.span->start), std::tuple(receive, "f", arrival)}) {
        Put({{"ph", phase},
             {"bp", "e"},
             {"id", id},
             {"cat", "transfer"},
             {"name", "transfer"},
             {"pid", place.trace + 1},
             {"tid", rows_.at(place.span)},
             {"ts", Micros(time - timeline_.first())}});
      }
      ++id;
    }
    out_ << "\n]}\n";
  }

 private:
  // With a quarter more, a viewer gets the nanoseconds back whether it rounds or truncates.
  static double Micros(std::int64_t nanoseconds) {
    return (static_cast<double>(nanoseconds) + 0.25) / 1000;
  }

  // A name may have been cut off inside a character.
  void Put(const Json& event) {
    out_ << std::exchange(separator_, ",\n")
         << event.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

  void WriteProcess(std::size_t index) {
    const Trace& trace = timeline_.traces()[index];
    const std::size_t pid = index + 1;
    Put({{"ph", "M"}, {"name", "process_name"}, {"pid", pid}, {"args", {{"name", trace.name}}}});
    std::vector<const Span*> spans;
    spans.reserve(trace.spans.size());
    for (const Span& span : trace.spans) spans.push_back(&span);
    std::ranges::stable_sort(spans, {}, &Span::start);
    // Slices in a row must not overlap, so each kind has as many rows as it has spans at once.
    std::map<Kind, std::multimap<std::int64_t, int>> free_from;
    for (const Span* span : spans) {
      std::multimap<std::int64_t, int>& rows = free_from[span->kind];
      const bool reuses = !rows.empty() && rows.begin()->first < span->start;
      const int row = reuses ? rows.extract(rows.begin()).mapped() : ++last_row_;
      rows.emplace(timeline_.EndOf(*span), row);
      if (!reuses) {
        Put({{"ph", "M"},
             {"name", "thread_name"},
             {"pid", pid},
             {"tid", row},
             {"args", {{"name", kTracks.at(static_cast<int>(span->kind))}}}});
      }
      if (span->flow != 0) rows_[span] = row;
      WriteSpan(*span, pid, row);
    }
  }

  void WriteSpan(const Span& span, std::size_t pid, int row) {
    const auto slice = [&](const std::string& name, std::int64_t from, std::int64_t to,
                           const Json& arguments) {
      Put({{"ph", "X"},
           {"name", name},
           {"cat", kTracks.at(static_cast<int>(span.kind))},
           {"pid", pid},
           {"tid", row},
           {"ts", Micros(from - timeline_.first())},
           {"dur", Micros(to - from)},
           {"args", arguments}});
    };
    Json arguments = {{"bytes", span.bytes},
                      {"outcome", span.end != 0 ? Name(span.code) : "unfinished"}};
    if (span.kind == Kind::kService && span.code != Code::kOk) arguments["outcome"] = "raised";
    if (span.kind == Kind::kNode) arguments["parent"] = span.step;
    if (span.kind == Kind::kOp || span.kind == Kind::kCall) {
      arguments["step"] = span.step;
      arguments["parent"] = fmt::format("context {:x}", span.scope);
    }
    const std::int64_t end = timeline_.EndOf(span);
    slice(NameOf(span), span.start, end, arguments);
    if (span.kind > Kind::kKeyedCollective) return;
    slice("waiting", span.start, span.met != 0 ? span.met : end, Json::object());
    if (span.met != 0) slice("moving", span.met, end, Json::object());
  }

  const Timeline& timeline_;
  std::ostream& out_;
  const char* separator_ = "\n";
  int last_row_ = 0;
  std::map<const Span*, int> rows_;  // Of the ends of transfers.
};

}  // namespace

Status MergeTraces(const std::vector<std::string>& paths, const std::string& output) {
  PLAIT_TRY(std::vector<Trace> traces, ReadAll(paths, output));
  const Timeline timeline(std::move(traces));
  std::ofstream out(output);
  if (out) Writer(timeline, out).Write();
  if (!out.flush()) return SystemError("cannot write " + output);
  fmt::print("wrote {} from {} traces; ui.perfetto.dev opens it\n", output,
             timeline.traces().size());
  for (const Trace& trace : timeline.traces()) {
    if (trace.lost > 0)
      fmt::print("{} kept only its latest spans, and lost {}\n", trace.name, trace.lost);
  }
  fmt::print("{}", timeline.Culprits());
  return {};
}

}  // namespace plait::cli
