#include "membership/join_messages.h"

#include "base/team.h"
#include "base/wire.h"

namespace plait {
namespace {

bool IsReach(Reach reach) { return reach >= Reach::kUnix && reach <= Reach::kOutward; }

}  // namespace

std::string JoinOffer::Encode() const {
  WireWriter writer;
  writer.Put(JoinFrame::kOffer).PutString(member).PutString(host_id).PutString(tcp_host);
  return writer.Put(reach).Put(tls).bytes();
}

std::optional<JoinOffer> JoinOffer::Decode(std::string_view frame) {
  WireReader reader(frame);
  const bool typed = reader.Get<JoinFrame>() == JoinFrame::kOffer;
  JoinOffer it;
  for (std::string* text : {&it.member, &it.host_id, &it.tcp_host}) *text = reader.GetString();
  it.reach = reader.Get<Reach>();
  it.tls = reader.Get<bool>();
  return typed && reader.Finished() && IsReach(it.reach) ? std::optional(it) : std::nullopt;
}

std::string JoinRequest::Encode() const {
  return WireWriter().Put(JoinFrame::kRequest).PutString(member.Encode()).Put(reach).bytes();
}

std::optional<JoinRequest> JoinRequest::Decode(std::string_view frame) {
  WireReader reader(frame);
  const bool typed = reader.Get<JoinFrame>() == JoinFrame::kRequest;
  const std::optional<Roster::Member> member = Roster::Member::Decode(reader.GetString());
  const auto reach = reader.Get<Reach>();
  if (!typed || !member || !reader.Finished() || !IsReach(reach)) return std::nullopt;
  return JoinRequest{*member, reach};
}

std::string JoinGrant::Encode() const {
  WireWriter writer;
  writer.Put(JoinFrame::kGrant).PutString(group).PutString(roster.secret).PutString(roster.epoch);
  for (const int number : {roster.threads, roster.global_ranks_used, rank, newcomers})
    writer.Put(number);
  return writer.Put(roster.crowded).bytes();
}

std::optional<JoinGrant> JoinGrant::Decode(std::string_view frame) {
  WireReader reader(frame);
  const bool typed = reader.Get<JoinFrame>() == JoinFrame::kGrant;
  JoinGrant it;
  Roster& roster = it.roster;
  for (std::string* text : {&it.group, &roster.secret, &roster.epoch}) *text = reader.GetString();
  for (int* number : {&roster.threads, &roster.global_ranks_used, &it.rank, &it.newcomers})
    *number = reader.Get<int>();
  roster.crowded = reader.Get<bool>();
  const bool sound = roster.threads >= 1 && roster.threads <= Team::kMostThreads;
  return typed && sound && reader.Finished() ? std::optional(it) : std::nullopt;
}

}  // namespace plait
