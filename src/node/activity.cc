#include "node/activity.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/clock.h"
#include "base/wire.h"

namespace plait {

void Activity::Add(Call call) {
  const auto place = std::ranges::upper_bound(calls, call.age, std::greater(), &Call::age);
  calls.insert(place, std::move(call));
  if (calls.size() <= kMostCalls) return;
  calls.pop_back();
  ++more_calls;
}

std::string Activity::Encode() const {
  WireWriter writer;
  writer.Put(state).Put(made).PutString(last).PutString(links).Put(more_calls);
  writer.Put(static_cast<std::uint8_t>(calls.size()));
  for (const Call& call : calls) writer.PutString(call.title).Put(call.age.count());
  writer.Put(static_cast<std::uint16_t>(keys.size()));
  for (const std::uint64_t key : keys) writer.Put(key);
  return writer.bytes();
}

Activity Activity::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  Activity activity = {.state = reader.Get<State>(), .made = reader.Get<std::uint64_t>()};
  activity.last = reader.GetString();
  activity.links = reader.GetString();
  activity.more_calls = reader.Get<std::uint64_t>();
  activity.calls.resize(std::min<std::size_t>(reader.Get<std::uint8_t>(), kMostCalls));
  for (Call& call : activity.calls) {
    call = {std::string(reader.GetString()), Duration(reader.Get<Duration::rep>())};
  }
  activity.keys.resize(std::min<std::size_t>(reader.Get<std::uint16_t>(), kMostKeys));
  for (std::uint64_t& key : activity.keys) key = reader.Get<std::uint64_t>();
  return reader.Finished() && activity.state <= State::kBusy ? activity : Activity();
}

std::string Activity::Describe(bool with_ages) const {
  if (state == State::kBusy) return "in a long copy";
  if (state == State::kSilent) return "does not answer: it is frozen, or its network is cut";
  if (state == State::kDeparted) return "is out of the group";
  if (calls.empty()) return "in no call, after " + last;
  std::string text;
  for (const Call& call : calls) {
    text += fmt::format("{} {}", text.empty() ? "in" : ",", call.title);
    if (with_ages) text += fmt::format(" for {:.1f} s", Seconds(call.age));
  }
  return more_calls == 0 ? text : fmt::format("{} and {} more", text, more_calls);
}

}  // namespace plait
