#include "membership/admission.h"

#include "base/team.h"
#include "base/wire.h"

namespace plait {
namespace {

bool IsReach(Reach reach) { return reach >= Reach::kUnix && reach <= Reach::kOutward; }

}  // namespace

std::string Welcome::Encode() const {
  WireWriter writer;
  writer.Put(DoorFrame::kWelcome).PutString(member).PutString(host_id).PutString(tcp_host);
  return writer.Put(reach).Put(tls).bytes();
}

std::optional<Welcome> Welcome::Decode(std::string_view frame) {
  WireReader reader(frame);
  const bool typed = reader.Get<DoorFrame>() == DoorFrame::kWelcome;
  Welcome it;
  for (std::string* text : {&it.member, &it.host_id, &it.tcp_host}) *text = reader.GetString();
  it.reach = reader.Get<Reach>();
  it.tls = reader.Get<bool>();
  return typed && reader.Finished() && IsReach(it.reach) ? std::optional(it) : std::nullopt;
}

std::string Card::Encode() const {
  return WireWriter().Put(DoorFrame::kCard).PutString(member.Encode()).Put(reach).bytes();
}

std::optional<Card> Card::Decode(std::string_view frame) {
  WireReader reader(frame);
  const bool typed = reader.Get<DoorFrame>() == DoorFrame::kCard;
  const std::optional<Roster::Member> member = Roster::Member::Decode(reader.GetString());
  const auto reach = reader.Get<Reach>();
  if (!typed || !member || !reader.Finished() || !IsReach(reach)) return std::nullopt;
  return Card{*member, reach};
}

std::string Ticket::Encode() const {
  WireWriter writer;
  writer.Put(DoorFrame::kTicket).PutString(group).PutString(roster.secret).PutString(roster.epoch);
  for (const int number : {roster.threads, roster.global_ranks_used, rank, newcomers})
    writer.Put(number);
  return writer.Put(roster.crowded).bytes();
}

std::optional<Ticket> Ticket::Decode(std::string_view frame) {
  WireReader reader(frame);
  const bool typed = reader.Get<DoorFrame>() == DoorFrame::kTicket;
  Ticket it;
  Roster& roster = it.roster;
  for (std::string* text : {&it.group, &roster.secret, &roster.epoch}) *text = reader.GetString();
  for (int* number : {&roster.threads, &roster.global_ranks_used, &it.rank, &it.newcomers})
    *number = reader.Get<int>();
  roster.crowded = reader.Get<bool>();
  const bool sound = roster.threads >= 1 && roster.threads <= Team::kMostThreads;
  return typed && sound && reader.Finished() ? std::optional(it) : std::nullopt;
}

}  // namespace plait
