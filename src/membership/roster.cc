#include "membership/roster.h"

#include "base/wire.h"

namespace plait {

std::string Roster::Member::Encode() const {
  WireWriter writer;
  for (const int number : {pid, host, task, global_rank, locality.node, locality.cache})
    writer.Put(number);
  writer.Put(transport).Put(ucx);
  for (const std::string* text : {&host_name, &unix_address, &tcp_address, &host_id})
    writer.PutString(*text);
  return writer.bytes();
}

std::optional<Roster::Member> Roster::Member::Decode(std::string_view bytes) {
  constexpr std::size_t kLongest = 1024;
  WireReader reader(bytes);
  Member it;
  for (int* number :
       {&it.pid, &it.host, &it.task, &it.global_rank, &it.locality.node, &it.locality.cache}) {
    *number = reader.Get<int>();
  }
  it.transport = reader.Get<Transport>();
  it.ucx = reader.Get<bool>();
  for (std::string* text : {&it.host_name, &it.unix_address, &it.tcp_address, &it.host_id})
    *text = reader.GetString();
  if (!reader.Finished() || bytes.size() > kLongest || it.transport > Transport::kTcp)
    return std::nullopt;
  return it;
}

}  // namespace plait
