#include "mesh/overlay.h"

#include <algorithm>

#include "base/log.h"
#include "base/wire.h"

namespace plait {
namespace {

enum class Frame : std::uint8_t { kHeartbeat, kNotice, kDeparture };

constexpr Duration kWarnAfter = std::chrono::seconds(5);
constexpr Duration kGoodbyeTime = std::chrono::seconds(1);

void Keep(std::optional<Promise<>>& promise, const Status& status) {
  if (auto taken = std::exchange(promise, std::nullopt)) taken->Set(status);
}

}  // namespace

Overlay::Overlay(Scheduler& scheduler, Gate& gate, const Roster& roster, int rank,
                 Duration peer_timeout, OnMeshEvent emit, Promise<> connected)
    : roster_(roster),
      rank_(rank),
      peer_timeout_(peer_timeout),
      tick_(std::min<Duration>(std::chrono::seconds(1), peer_timeout / 8)),
      emit_(std::move(emit)),
      departed_(roster.size()),
      last_notice_(roster.size()),
      connected_(std::move(connected)),
      timer_(scheduler) {
  const int size = roster.size();
  for (int distance = 1; distance < size; distance *= 2) {
    neighbours_.push_back({.rank = (rank + distance) % size, .dialed = true});
    neighbours_.push_back({.rank = (rank + size - distance) % size});
  }
  if (neighbours_.empty()) {
    Keep(connected_, {});
    return;
  }
  timer_.Start(tick_, [this] { Tick(); });
  for (Neighbour& neighbour : neighbours_) {
    if (!neighbour.dialed) continue;
    const std::string& address = roster.AddressOf(neighbour.rank, rank);
    gate.Dial(address, {Purpose::kOverlay, rank, neighbour.rank},
              [this, &neighbour, &address](Result<Connection> connection) {
                if (connection.ok()) return Attach(neighbour, std::move(connection->socket));
                Depart({neighbour.rank, Departure::How::kLost,
                        fmt::format("cannot be reached from rank {} at {}: {}", rank_, address,
                                    connection.status().message())},
                       nullptr);
                End(neighbour);
              });
  }
}

void Overlay::Accept(Connection connection) {
  for (Neighbour& neighbour : neighbours_) {
    if (neighbour.rank == connection.introduction.from && !neighbour.dialed && !neighbour.channel) {
      return Attach(neighbour, std::move(connection.socket));
    }
  }
}

void Overlay::Attach(Neighbour& neighbour, std::unique_ptr<Socket> socket) {
  if (neighbour.ended) return;
  neighbour.channel = std::make_unique<Channel>(
      std::move(socket), [this, &neighbour](std::string_view frame) { OnFrame(neighbour, frame); },
      [this, &neighbour](const Status& /*why*/) {
        Depart({neighbour.rank, Departure::How::kDied, "died"}, &neighbour);
        End(neighbour);
      });
  for (const std::string& frame : std::exchange(neighbour.backlog, {})) {
    neighbour.channel->Send(frame);
  }
  if (std::ranges::all_of(neighbours_, [](const Neighbour& n) { return n.channel != nullptr; })) {
    Keep(connected_, {});
  }
}

void Overlay::End(Neighbour& neighbour) {
  neighbour.ended = true;
  neighbour.channel.reset();
  CheckHeard();
}

void Overlay::CheckHeard() {
  if (std::ranges::all_of(neighbours_, [&](auto& n) { return n.ended || departed_[n.rank]; })) {
    Keep(heard_, {});
  }
}

void Overlay::OnFrame(Neighbour& from, std::string_view frame) {
  if (departed_[from.rank]) return;  // A dropped rank that wakes must not disturb the others.
  from.silence = {};
  WireReader reader(frame);
  const auto type = reader.Get<Frame>();
  if (type == Frame::kHeartbeat && reader.Finished()) return;
  const int subject = reader.Get<std::int32_t>();
  const bool known = subject >= 0 && subject < roster_.size();
  if (type == Frame::kNotice) {
    const auto number = reader.Get<std::uint64_t>();
    const std::string_view body = reader.GetString();
    if (known && reader.Finished()) {
      if (number <= last_notice_[subject]) return;
      last_notice_[subject] = number;
      Flood(frame, &from);
      return emit_(Notice{subject, std::string(body)});
    }
  } else if (type == Frame::kDeparture) {
    const auto how = reader.Get<Departure::How>();
    const std::string_view detail = reader.GetString();
    if (known && how <= Departure::How::kLost && reader.Finished()) {
      return Depart({subject, how, std::string(detail)}, &from);
    }
  }
  Depart({from.rank, Departure::How::kLost, fmt::format("sent rank {} a malformed frame", rank_)},
         nullptr);
}

void Overlay::Flood(std::string_view frame, const Neighbour* except) {
  for (Neighbour& neighbour : neighbours_) {
    if (&neighbour == except || neighbour.ended || departed_[neighbour.rank]) continue;
    if (neighbour.channel) {
      neighbour.channel->Send(frame);
    } else {
      neighbour.backlog.emplace_back(frame);
    }
  }
}

void Overlay::Announce(std::string_view body) {
  WireWriter frame;
  frame.Put(Frame::kNotice).Put(rank_).Put(++last_notice_[rank_]).PutString(body);
  Flood(frame.bytes(), nullptr);
}

void Overlay::Depart(Departure departure, const Neighbour* from) {
  const int rank = departure.rank;
  // Neighbours hang up on a rank that leaves or was dropped, which says nothing about them.
  const bool own_finding = from == nullptr || departure.how == Departure::How::kDied;
  if (departed_[rank] || (departed_[rank_] && own_finding)) return;

  WireWriter frame;
  frame.Put(Frame::kDeparture).Put(rank).Put(departure.how).PutString(departure.detail);
  Flood(frame.bytes(), from);
  departed_[rank] = true;
  for (Neighbour& neighbour : neighbours_) {
    // A lost rank keeps its connections, so that it can read its fate if it wakes.
    if (neighbour.rank == rank && departure.how != Departure::How::kLost) End(neighbour);
  }
  const bool left = departure.how == Departure::How::kLeft;
  Keep(connected_, {Code::kPeerFailed,
                    fmt::format("{} {}", roster_.Describe(rank), left ? "left" : departure.detail),
                    {rank}});
  if (!leaving_) emit_(std::move(departure));
}

void Overlay::Leave(std::string farewell, Promise<> heard) {
  leaving_ = true;
  Depart({rank_, Departure::How::kLeft, std::move(farewell)}, nullptr);
  heard_.emplace(std::move(heard));
  timer_.Start(kGoodbyeTime, [this] { Keep(heard_, {}); });
  CheckHeard();
}

// Silence is counted in ticks, not by the clock: when a whole job is suspended and resumed, the
// pause is one tick, and nobody is blamed for it.
void Overlay::Tick() {
  timer_.Start(tick_, [this] { Tick(); });
  for (Neighbour& neighbour : neighbours_) {
    if (neighbour.ended || departed_[neighbour.rank]) continue;
    if (neighbour.channel) neighbour.channel->Send(WireWriter().Put(Frame::kHeartbeat).bytes());
    const Duration before = std::exchange(neighbour.silence, neighbour.silence + tick_);
    if (before >= peer_timeout_) {
      Depart({neighbour.rank, Departure::How::kLost,
              fmt::format("has not answered rank {} for {:g} s (PLAIT_PEER_TIMEOUT): it is frozen "
                          "or its network is cut",
                          rank_, Seconds(peer_timeout_))},
             nullptr);
    } else if (neighbour.dialed && before >= kWarnAfter && before - tick_ < kWarnAfter) {
      Log(LogLevel::kWarning, "{} has not answered rank {} for {:g} s",
          roster_.Describe(neighbour.rank), rank_, Seconds(kWarnAfter));
    }
  }
}

}  // namespace plait
