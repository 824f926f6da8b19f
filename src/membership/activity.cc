#include "membership/activity.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/clock.h"
#include "base/wire.h"

namespace plait {
namespace {

void PutCall(WireWriter& writer, const Activity::CallSummary& call) {
  writer.PutString(call.title).Put(call.group).PutString(call.group_name).Put(call.age.count());
}

Activity::CallSummary GetCall(WireReader& reader) {
  return {std::string(reader.GetString()), reader.Get<std::uint64_t>(),
          std::string(reader.GetString()), Duration(reader.Get<Duration::rep>())};
}

std::string TitleSeenFrom(std::uint64_t group, const Activity::CallSummary& call) {
  if (call.group == group || call.group_name.empty()) return call.title;
  return fmt::format("{} on group \"{}\"", call.title, call.group_name);
}

}  // namespace

void Activity::Add(CallSummary call) {
  const auto place = std::ranges::upper_bound(calls, call.age, std::greater(), &CallSummary::age);
  calls.insert(place, std::move(call));
  if (calls.size() <= kMostCalls) return;
  calls.pop_back();
  ++more_calls;
}

std::string Activity::Encode() const {
  WireWriter writer;
  writer.Put(state).PutString(links).Put(more_calls);
  PutCall(writer, last);
  writer.Put(static_cast<std::uint8_t>(calls.size()));
  for (const CallSummary& call : calls) PutCall(writer, call);
  writer.Put(static_cast<std::uint8_t>(groups.size()));
  for (const Progress& progress : groups) writer.Put(progress.group).Put(progress.made);
  writer.Put(static_cast<std::uint16_t>(keys.size()));
  for (const std::uint64_t key : keys) writer.Put(key);
  return writer.bytes();
}

Activity Activity::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  Activity activity = {.state = reader.Get<State>()};
  activity.links = reader.GetString();
  activity.more_calls = reader.Get<std::uint64_t>();
  activity.last = GetCall(reader);
  activity.calls.resize(std::min<std::size_t>(reader.Get<std::uint8_t>(), kMostCalls));
  for (CallSummary& call : activity.calls) call = GetCall(reader);
  activity.groups.resize(reader.Get<std::uint8_t>());
  for (Progress& progress : activity.groups)
    progress = {reader.Get<std::uint64_t>(), reader.Get<std::uint64_t>()};
  activity.keys.resize(std::min<std::size_t>(reader.Get<std::uint16_t>(), kMostKeys));
  for (std::uint64_t& key : activity.keys) key = reader.Get<std::uint64_t>();
  return reader.Finished() && activity.state <= State::kBusy ? activity : Activity();
}

std::string Activity::Describe(std::uint64_t group, bool with_ages) const {
  if (state == State::kBusy) return "in a long copy";
  if (state == State::kSilent) return "does not answer: it is frozen, or its network is cut";
  if (state == State::kDeparted) return "is out of the group";
  if (calls.empty()) return "in no call, after " + TitleSeenFrom(group, last);
  std::string text;
  for (const CallSummary& call : calls) {
    text += fmt::format("{} {}", text.empty() ? "in" : ",", TitleSeenFrom(group, call));
    if (with_ages) text += fmt::format(" for {:.1f} s", Seconds(call.age));
  }
  return more_calls == 0 ? text : fmt::format("{} and {} more", text, more_calls);
}

}  // namespace plait
