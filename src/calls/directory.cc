#include "calls/directory.h"

#include <fmt/core.h>

#include "node/handshake.h"
#include "node/host.h"

namespace plait::calls {

std::string Card::Encode() const {
  WireWriter writer;
  writer.Put(kProtocolVersion).Put(rank).Put(world_size).Put(pid);
  writer.Put(transport).Put(tls).Put(trusts).Put(addresses);
  for (const std::string* text :
       {&name, &host_name, &host_id, &unix_address, &tcp_address, &store_host, &salt}) {
    writer.PutString(*text);
  }
  return writer.bytes();
}

Result<Card> Card::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  const auto version = reader.Get<std::uint32_t>();
  Card card = {.rank = reader.Get<int>(),
               .world_size = reader.Get<int>(),
               .pid = reader.Get<int>(),
               .transport = reader.Get<Transport>(),
               .tls = reader.Get<bool>(),
               .trusts = reader.Get<bool>(),
               .addresses = reader.Get<std::uint64_t>()};
  for (std::string* text : {&card.name, &card.host_name, &card.host_id, &card.unix_address,
                            &card.tcp_address, &card.store_host, &card.salt}) {
    *text = reader.GetString();
  }
  // Whoever can write to the store must not lead a worker without a token onto the network.
  if (version == kProtocolVersion && reader.Finished() && card.unix_address.starts_with("unix:"))
    return card;
  return Status(Code::kMismatch,
                fmt::format("another worker speaks another protocol (version {}, against {} here): "
                            "install the same Plait release everywhere",
                            version, kProtocolVersion));
}

std::string Card::Describe() const {
  if (pid == 0) return "a worker that had not finished joining";
  return fmt::format("worker \"{}\" (rank {}, host {}, pid {})", name, rank, host_name, pid);
}

bool Card::IsNear(const Card& self) const {
  return host_id == self.host_id && (addresses == self.addresses || ListensHere(unix_address));
}

void Directory::Add(PeerId peer, Card card) {
  const MutexLock lock(mutex_);
  entries_[peer].card = std::move(card);
}

void Directory::Admit(PeerId peer) {
  const MutexLock lock(mutex_);
  entries_[peer].member = true;
  ++version_;
}

std::optional<Status> Directory::MarkLost(PeerId peer, std::string_view fate) {
  const MutexLock lock(mutex_);
  Entry& entry = entries_[peer];
  if (!entry.fate.ok()) return std::nullopt;
  ++version_;
  return entry.fate = {Code::kPeerFailed,
                       fmt::format("{} {}", entry.card.Describe(), fate),
                       {entry.card.rank}};
}

Directory::Entry Directory::At(PeerId peer) const {
  const MutexLock lock(mutex_);
  const auto entry = entries_.find(peer);
  return entry == entries_.end() ? Entry() : entry->second;
}

std::map<PeerId, Directory::Entry> Directory::entries() const {
  const MutexLock lock(mutex_);
  return entries_;
}

}  // namespace plait::calls
