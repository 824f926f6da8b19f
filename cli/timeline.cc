#include "timeline.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <set>

#include "base/clock.h"
#include "base/fd.h"
#include "base/wording.h"

namespace plait::cli {
namespace {

using Kind = Span::Kind;

// Above any clock's reading, and far enough from the end for sums of a few.
constexpr std::int64_t kLatest = std::int64_t{1} << 61;

template <std::size_t kSize>
std::string Text(const std::array<char, kSize>& padded) {
  return {padded.begin(), std::ranges::find(padded, '\0')};
}

void Shift(Span& span, std::int64_t by) {
  for (std::int64_t* time : {&span.start, &span.met, &span.end}) *time += *time != 0 ? by : 0;
}

bool Plausible(const Span& span) {
  const std::int64_t last = span.end != 0 ? span.end : kLatest;
  return span.kind <= Kind::kService && span.start > 0 && span.start <= last && last <= kLatest &&
         (span.met == 0 || (span.met >= span.start && span.met <= last));
}

}  // namespace

std::string NameOf(const Span& span) { return Text(span.name); }

Result<Trace> Trace::Read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return Invalid("{}", SystemError("cannot read " + path).message());
  const auto read = [&](auto& into) {
    return bool{file.read(reinterpret_cast<char*>(&into), sizeof into)};
  };
  TraceHeader header;
  if (!read(header) || header.magic != TraceHeader::kMagic || header.wall_clock_lead < -kLatest ||
      header.wall_clock_lead > kLatest) {
    return Invalid("{} is not a trace that PLAIT_TRACE has written", path);
  }
  const std::uint64_t kept = std::min(header.spans, header.capacity);
  Trace trace = {Text(header.name), Text(header.clock), header.spans - kept,
                 header.wall_clock_lead};
  for (std::uint64_t place = 0; place < kept; ++place) {
    Span span;
    if (!read(span)) return Invalid("{} is cut off after {} of its {} spans", path, place, kept);
    if (Plausible(span)) trace.spans.push_back(span);  // Else its process died while writing it.
  }
  std::ranges::sort(trace.spans, {}, &Span::serial);
  return trace;
}

Timeline::Timeline(std::vector<Trace> traces) : traces_(std::move(traces)) {
  // So rank 2 comes before rank 10.
  std::ranges::stable_sort(traces_, {},
                           [](const Trace& it) { return std::pair(it.name.find(" ("), it.name); });
  // Processes that share a clock have each measured its lead, and got slightly different ones.
  std::map<std::string_view, std::int64_t> leads;
  for (Trace& trace : traces_) {
    const std::int64_t lead = leads.try_emplace(trace.clock, trace.wall_clock_lead).first->second;
    for (Span& span : trace.spans) Shift(span, lead);
  }
  Match();
  Align();
  first_ = INT64_MAX;
  for (const Trace& trace : traces_) {
    for (const Span& span : trace.spans) {
      first_ = std::min(first_, span.start);
      last_ = std::max({last_, span.start, span.met, span.end});
    }
  }
}

void Timeline::Match() {
  using Id = std::pair<std::uint64_t, std::uint64_t>;
  // The calls of a key can only be matched by counting, and so only if none has been lost.
  const bool whole = std::ranges::all_of(traces_, [](const Trace& it) { return it.lost == 0; });
  std::map<std::pair<Id, int>, std::vector<Place>> calls;
  std::map<std::uint64_t, std::array<std::optional<Place>, 2>> flows;
  std::map<Id, Place> issued;
  std::vector<Place> run;
  for (std::size_t index = 0; index < traces_.size(); ++index) {
    const bool client = traces_[index].name.starts_with("client");
    std::map<Id, int> made;
    for (Span& span : traces_[index].spans) {
      const Id id = {span.scope, span.step};
      const Place place = {index, &span};
      if (span.kind == Kind::kCollective) calls[{id, 0}].push_back(place);
      if (span.kind == Kind::kKeyedCollective && whole) calls[{id, ++made[id]}].push_back(place);
      const bool starts_flow = span.kind == Kind::kSend || span.kind == Kind::kRequest;
      if (span.flow != 0) flows[span.flow].at(starts_flow ? 0 : 1) = place;
      if (span.kind == Kind::kOp || span.kind == Kind::kCall)
        client ? void(issued[id] = place) : run.push_back(place);
    }
  }
  for (auto& [id, places] : calls) collectives_.push_back(std::move(places));
  for (const auto& [flow, ends] : flows) {
    if (!ends[0] || !ends[1]) continue;
    const Span& last = *ends[1]->span;
    if (last.kind == Kind::kService) ops_.emplace_back(*ends[0], *ends[1]);
    if (last.kind == Kind::kService || (last.end != 0 && last.code == Code::kOk))
      transfers_.emplace_back(*ends[0], *ends[1]);
  }
  for (const Place& place : run) {
    const auto origin = issued.find({place.span->scope, place.span->step});
    if (origin == issued.end()) continue;
    ops_.emplace_back(origin->second, place);
    // A worker does not know a function's name.
    if (place.span->kind == Kind::kCall) place.span->name = origin->second.span->name;
  }
}

// Each message bounds how far two clocks can differ. With bounds on both sides the middle is taken,
// and with one the wall clocks are believed as far as it allows.
void Timeline::Align() {
  std::map<std::pair<std::string_view, std::string_view>, std::int64_t> least;  // From, to.
  const auto precedes = [&](const Place& from, std::int64_t sent, const Place& to,
                            std::int64_t seen) {
    const std::pair<std::string_view, std::string_view> clocks(traces_[from.trace].clock,
                                                               traces_[to.trace].clock);
    if (sent == 0 || seen == 0 || clocks.first == clocks.second) return;
    std::int64_t& gap = least.try_emplace(clocks, seen - sent).first->second;
    gap = std::min(gap, seen - sent);
  };
  for (const std::vector<Place>& call : collectives_) {
    for (const Place& place : call) {
      precedes(call[0], call[0].span->start, place, place.span->met);
      precedes(place, place.span->start, call[0], call[0].span->met);
    }
  }
  for (const auto& [send, receive] : transfers_)
    precedes(send, send.span->start, receive, receive.span->end);
  for (const auto& [client, worker] : ops_) {
    precedes(client, client.span->start, worker, worker.span->start);
    if (client.span->code == Code::kOk)
      precedes(worker, worker.span->end, client, client.span->end);
  }

  std::map<std::string_view, std::int64_t> ahead;
  const std::function<void(std::string_view)> spread = [&](std::string_view known) {
    std::vector<std::string_view> reached;
    for (const Trace& trace : traces_) {
      const auto there = least.find({known, trace.clock});
      const auto back = least.find({trace.clock, known});
      if (ahead.contains(trace.clock) || (there == least.end() && back == least.end())) continue;
      ahead[reached.emplace_back(trace.clock)] =
          ahead[known] + (back == least.end()    ? std::min<std::int64_t>(there->second, 0)
                          : there == least.end() ? std::max<std::int64_t>(-back->second, 0)
                                                 : (there->second - back->second) / 2);
    }
    std::ranges::for_each(reached, spread);
  };
  for (const Trace& trace : traces_) {
    if (ahead.try_emplace(trace.clock, 0).second) spread(trace.clock);
  }
  for (Trace& trace : traces_) {
    for (Span& span : trace.spans) Shift(span, -ahead[trace.clock]);
  }
}

std::string Timeline::Culprits() const {
  struct Account {
    std::size_t trace = 0;
    std::int64_t waited = 0;  // By the rank that came first.
    std::size_t last = 0;
    std::string missed;
  };
  std::map<std::uint64_t, std::set<std::size_t>> members;
  for (const std::vector<Place>& call : collectives_) {
    for (const Place& place : call) members[place.span->scope].insert(place.trace);
  }
  std::vector<Account> accounts(traces_.size());
  for (std::size_t trace = 0; Account & account : accounts) account.trace = trace++;
  for (const std::vector<Place>& call : collectives_) {
    const auto [first, last] =
        std::ranges::minmax(call, {}, [](const Place& it) { return it.span->start; });
    std::set<std::size_t> absent = members[first.span->scope];
    for (const Place& place : call) absent.erase(place.trace);
    const bool met = std::ranges::any_of(call, [](const Place& it) { return it.span->met != 0; });
    if (absent.empty() && call.size() > 1) {
      accounts[last.trace].waited += last.span->start - first.span->start;
      ++accounts[last.trace].last;
    }
    // If the call met, those that are absent have only lost their spans.
    for (const std::size_t trace : met ? std::set<std::size_t>() : absent) {
      accounts[trace].waited += EndOf(*first.span) - first.span->start;
      if (accounts[trace].missed.empty())
        accounts[trace].missed = ", and never made " + NameOf(*first.span);
    }
  }
  constexpr std::size_t kMostLines = 8;
  std::ranges::stable_sort(accounts, std::greater(), &Account::waited);
  std::string text;
  for (const Account& account : std::span(accounts).first(std::min(accounts.size(), kMostLines))) {
    if (account.waited == 0) break;
    text +=
        fmt::format("{} kept the others waiting for {:.6f} s: it came last to {} of {} calls{}\n",
                    traces_[account.trace].name, Seconds(Duration(account.waited)), account.last,
                    collectives_.size(), account.missed);
  }
  return text;
}

}  // namespace plait::cli
