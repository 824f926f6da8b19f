#include "bootstrap/socket_store.h"

#include <algorithm>

#include "base/try.h"
#include "base/wire.h"
#include "node/settings.h"
#include "transport/socket_address.h"

namespace plait {
namespace {

std::string Encode(const std::string& key, const std::string& value) {
  return WireWriter().PutString(key).PutString(value).bytes();
}

// Returns whether the entry was new.
bool Insert(StoreEntries& entries, std::string_view frame) {
  WireReader reader(frame);
  const std::string_view key = reader.GetString();
  const std::string_view value = reader.GetString();
  return reader.Finished() && entries.emplace(key, value).second;
}

}  // namespace

Result<std::unique_ptr<Relay>> Relay::Create() {
  PLAIT_TRY(std::shared_ptr<Node> node, Node::OfThisProcess());
  return std::make_unique<Relay>(std::move(node));
}

void Relay::Start(const Handshake::Terms& terms, int round, int ranks) {
  const auto accept = [&server = *server_, round, ranks](Connection connection) {
    const Introduction& caller = connection.introduction;
    if (caller.purpose != Purpose::kStore) return;
    // One from outside the job is let in to learn that the sizes differ.
    const bool member = caller.from >= 0 && caller.from < ranks;
    const int expected =
        member ? server.rounds.emplace(caller.from, caller.to).first->second : round;
    if (caller.to == expected) server.Add(std::move(connection.socket));
  };
  node_->platform().scheduler.Run([&] { server_->connector.Open(terms, accept, ranks); });
}

void Relay::Server::Add(std::unique_ptr<Socket> socket) {
  const auto client = clients.emplace(clients.end());
  *client = std::make_unique<FrameSocket>(
      std::move(socket),
      [this](std::string_view frame) {
        if (entries.size() >= 4 * std::size_t{kMostRanks} || !Insert(entries, frame)) return;
        for (const auto& frames : clients) frames->Send(frame);
      },
      [this, client](const Status& /*why*/) { clients.erase(client); });
  for (const auto& [key, value] : entries) (*client)->Send(Encode(key, value));
}

Result<std::shared_ptr<SocketStore>> SocketStore::Create(std::unique_ptr<Relay> relay,
                                                         const std::vector<std::string>& addresses,
                                                         Handshake::Terms terms,
                                                         Introduction introduction) {
  PLAIT_TRY(std::unique_ptr<EventLoop> loop, EventLoop::Create());
  auto store = std::make_shared<SocketStore>(std::move(loop));
  store->relay_ = std::move(relay);
  store->introduction_ = introduction;
  for (const std::string& address : addresses) store->ways_.push_back({address});
  store->connector_.Open(std::move(terms), nullptr);
  return store;
}

Result<bool> SocketStore::Connect() {
  constexpr int kMostTurns = 4;
  // Rank 0 may simply not be there yet. And one of several addresses may be somebody else's.
  const auto hopeless = [](const Way& way) {
    return way.failure.code() == Code::kMismatch || way.failure.code() == Code::kResourceExhausted;
  };
  for (Way& way : ways_) {
    if (!frames_ && !way.dialing && !hopeless(way)) Dial(way);
  }
  for (int turn = 0; turn < kMostTurns; ++turn) loop_->RunOnce(Duration::zero());
  if (frames_) return true;
  if (ways_.empty()) return Status(Code::kUnavailable, "rank 0 has no address but loopback");
  const auto refused = std::ranges::find_if(ways_, hopeless);
  if (refused == ways_.end()) return false;
  // The rest get a moment, since some may never answer.
  give_up_ = std::min(give_up_, loop_->Now() + std::chrono::seconds(5));
  if (loop_->Now() < give_up_ && !std::ranges::all_of(ways_, hopeless)) return false;
  return refused->failure.WithContext(
      fmt::format("cannot use the store of rank 0 at {}", refused->address));
}

std::string SocketStore::trouble() const {
  std::string text;
  for (const Way& way : ways_) {
    text += fmt::format("{} at {}: {}", text.empty() ? "" : ";", way.address,
                        way.failure.ok() ? "there is no answer" : way.failure.message());
  }
  return text;
}

void SocketStore::Dial(Way& way) {
  way.dialing = true;
  connector_.Dial(way.address, introduction_, [this, &way](Result<Connection> connection) {
    way.dialing = false;
    way.failure = connection.status();
    if (!connection.ok() || frames_) return;
    const std::string remote = connection->socket->remote();
    if (remote.starts_with("tcp:")) host_ = SocketAddress::Parse(remote)->host();
    frames_ = std::make_unique<FrameSocket>(
        std::move(connection->socket), [this](std::string_view frame) { Insert(entries_, frame); },
        [this](const Status& /*why*/) { frames_.reset(); });
    for (const std::string& frame : own_) frames_->Send(frame);
  });
}

Status SocketStore::Set(const std::string& key, const std::string& value) {
  own_.push_back(Encode(key, value));
  if (frames_) frames_->Send(own_.back());
  return {};
}

Result<std::optional<std::string>> SocketStore::Get(const std::string& key) {
  if (!entries_.contains(key)) PLAIT_RETURN_IF_ERROR(Connect().status());
  const auto entry = entries_.find(key);
  return entry == entries_.end() ? std::nullopt : std::optional(entry->second);
}

}  // namespace plait
