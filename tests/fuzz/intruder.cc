#include "fuzz/intruder.h"

#include <cstdlib>

#include "base/log.h"
#include "collective/calls.h"
#include "plait/group.h"

namespace plait::sim {

Intruder::Intruder()
    : victim_(world_, "sim:0"),
      heir_(world_, "sim:heir"),
      host_(world_),
      connector_({host_, host_, host_}) {
  SetLogLevel(LogLevel::kOff);
  (void)connector_.Listen("sim:1");
  Answer(Purpose::kStore, true, "");
  const auto roster = std::make_shared<Roster>();
  for (const int rank : {0, 1}) {
    roster->members.push_back(
        {"h", rank, rank, rank, Transport::kTcp, "", fmt::format("sim:{}", rank), rank});
  }
  (void)victim_.Connect(roster, 0, std::chrono::milliseconds(20));
}

Intruder::~Intruder() {
  for (Host* host : {&victim_.host(), &heir_.host(), &host_}) host->Kill();
  world_.Clear();
}

void Intruder::Connect(std::optional<Purpose> purpose) {
  if (!purpose) {
    sockets_.emplace_back(*host_.Connect("sim:0"), "");
    return;
  }
  std::unique_ptr<Socket> socket;
  connector_.Dial("sim:0", {*purpose, 1, 0},
                  [&](Result<Connection> connection) { socket = std::move(connection->socket); });
  world_.RunUntil([&] { return socket != nullptr; }, kDeadline);
  sockets_.emplace_back(std::move(socket), "");
}

void Intruder::Answer(Purpose purpose, bool shakes_hands, std::string bytes) {
  const auto take = [this, bytes = std::move(bytes)](std::unique_ptr<Socket> socket, bool wanted) {
    sockets_.emplace_back(std::move(socket), wanted ? bytes : "");
    Pump(sockets_.size() - 1);
  };
  if (!shakes_hands) {
    listener_ = *host_.Listen("sim:1");
    listener_->Accept([take](std::unique_ptr<Socket> socket) { take(std::move(socket), true); });
    return;
  }
  connector_.Open({"", kDeadline}, [take, purpose](Connection connection) {
    take(std::move(connection.socket), connection.introduction.purpose == purpose);
  });
}

void Intruder::Send(std::string_view bytes) {
  sockets_.back().second += bytes;
  Pump(sockets_.size() - 1);
}

// Writes what it can, and throws away what comes.
void Intruder::Pump(std::size_t index) {
  auto& [socket, unsent] = sockets_[index];
  std::array<char, 4096> ignored;
  const iovec in = Part(ignored.data(), ignored.size());
  if (!socket->Read({&in, 1}).ok()) return socket->Unwatch();
  const iovec out = Part(unsent.data(), unsent.size());
  if (const Result<std::size_t> written = socket->Write({&out, 1}); written.ok())
    unsent.erase(0, *written);
  socket->Watch(!unsent.empty(), [this, index] { Pump(index); });
}

void Intruder::StartCalls() {
  const auto tensor = [&](std::size_t count) { return Tensor::Of(buffers_.emplace_back(count)); };
  const auto start = [&](const Call& call) {
    ++unfinished_;
    victim_.Start(call).OnReady([this](const Status& /*status*/) { --unfinished_; });
  };
  const auto on = [](const CallOptions& options) { return Calls{0, 2, options}; };
  const Tensor x = tensor(4);
  const Tensor y = tensor(40);
  start(on({}).AllReduce(x, x, ReduceOp::kSum));
  start(on({}).Barrier());
  start(on({.key = "r", .algorithm = Algorithm::kRing}).AllReduce(y, y, ReduceOp::kMean));
  start(on({.key = "t", .algorithm = Algorithm::kTree}).Broadcast(tensor(4), 1));
  start(on({.key = "a"}).AllToAll(tensor(4), tensor(4)));
  start(on({}).Send(tensor(17000), 1, 0));
  start(on({}).Recv(tensor(4), 1, 0));
  start(on({.compare_bytes_only = true}).Recv(tensor(40), kAnySource, 1));
}

void Intruder::StartShrinking() {
  victim_.Shrink(heir_).OnReady([](const Result<Survivors>& survivors) {
    if (survivors.ok() && survivors->roster->members.at(survivors->rank).global_rank != 0)
      std::abort();
  });
}

void Intruder::Finish() {
  world_.RunUntil([] { return false; }, std::chrono::milliseconds(30));
  if (!world_.RunUntil([&] { return unfinished_ == 0; }, std::chrono::seconds(3))) std::abort();
}

}  // namespace plait::sim
