#include "membership/overlay.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/wire.h"

namespace plait {
namespace {

using How = Departure::How;
using Topic = Notice::Topic;

enum class Frame : std::uint8_t { kHeartbeat, kNotice, kDeparture };

// At the end of a job all ranks leave within moments, and need no new neighbours.
constexpr Duration kRepairDelay = std::chrono::milliseconds(20);

void Keep(std::optional<Promise<>>& promise, const Status& status) {
  if (auto taken = std::exchange(promise, std::nullopt)) taken->Set(status);
}

}  // namespace

Overlay::Overlay(Scheduler& scheduler, Connector& connector, const Roster& roster, int rank,
                 Duration peer_timeout, Listeners listeners)
    : clock_(scheduler),
      connector_(connector),
      roster_(roster),
      rank_(rank),
      peer_timeout_(peer_timeout),
      tick_(TickFor(peer_timeout)),
      listeners_(std::move(listeners)),
      last_awake_(scheduler.Now()),
      silent_(roster.size()),
      last_notice_(roster.size()),
      news_(roster.size()),
      timer_(scheduler),
      write_timer_(scheduler),
      repair_timer_(scheduler) {}

void Overlay::Start(Promise<> connected) {
  if (roster_.size() == 1) return connected.Set({});
  connected_.emplace(std::move(connected));
  timer_.Start(tick_, [this] { Tick(); });
  Connect();
}

void Overlay::FailToConnect(const Status& why) { Keep(connected_, why); }

// It also looks past silent ranks: behind them may be others, which only they were watching. It
// looks one further for each that it has tried itself, so a rank that is cut off doubles its reach
// at every step, and soon knows that it has no majority.
void Overlay::Connect() {
  const int size = roster_.size();
  for (int distance = 1; distance < size && !departed(rank_); distance *= 2) {
    bool replaced = false;
    int wanted = 1;
    for (int rank = (rank_ + distance) % size; rank != rank_ && wanted > 0;
         rank = (rank + 1) % size) {
      const bool tried = std::ranges::count(neighbours_, rank, &Neighbour::rank) > 0;
      if (silent_[rank] && tried) ++wanted;
      if (departed(rank)) continue;
      if ((!std::exchange(replaced, true) || !silent_[rank]) && !tried) {
        Dial(neighbours_.emplace_back(Neighbour{.rank = rank}));
      }
      if (!silent_[rank]) --wanted;
    }
  }
}

// A network that fails at once is no worse than one that is silent, and gets as much time. Only
// start-up does not wait for it.
void Overlay::Dial(Neighbour& neighbour) {
  const int rank = neighbour.rank;
  const std::string& address = roster_.AddressOf(rank, rank_);
  const auto done = [this, &neighbour, &address](Result<Connection> connection) {
    neighbour.dialing = false;
    if (connection.ok()) return Attach(neighbour, std::move(connection->socket));
    OnFailure(neighbour, connection.status().WithContext(address));
  };
  const auto go_on = [this, &neighbour, &address, rank](const Status& why) {
    neighbour.setback = fmt::format(" ({})", why.message());
    const std::string text = fmt::format("{} cannot be reached from rank {}: {}: {}",
                                         roster_.Describe(rank), rank_, address, why.message());
    Keep(connected_,
         why.code() == Code::kResourceExhausted ? why : Status(Code::kPeerFailed, text, {rank}));
    return Watched(neighbour);
  };
  neighbour.dialing = true;
  connector_.Dial(address, {Purpose::kOverlay, rank_, rank}, done, go_on);
}

void Overlay::Accept(Connection connection) {
  constexpr int kMostConnections = 8;
  const int rank = connection.introduction.from;
  std::erase_if(neighbours_, [](const Neighbour& n) { return n.ended && !n.dialing; });
  if (std::ranges::count(neighbours_, rank, &Neighbour::rank) >= kMostConnections) return;
  Attach(neighbours_.emplace_back(Neighbour{.rank = rank}), std::move(connection.socket));
}

void Overlay::Attach(Neighbour& neighbour, std::unique_ptr<Socket> socket) {
  if (neighbour.ended) return;
  neighbour.was_connected = true;
  neighbour.setback.clear();
  neighbour.frames = std::make_unique<FrameSocket>(
      std::move(socket), [this, &neighbour](std::string_view frame) { OnFrame(neighbour, frame); },
      [this, &neighbour](const Status& why) { OnClosed(neighbour, why); });
  news_.Replay([&](std::string_view frame) { neighbour.frames->Queue(frame); });
  neighbour.frames->Write();
  if (std::ranges::all_of(neighbours_, [](const Neighbour& n) { return n.frames != nullptr; })) {
    Keep(connected_, {});
  }
}

// A TCP connection can end while both its ranks live, as when one of their hosts has been paused
// for long. Only a second call tells. A rank that was wrongly taken for exited would not count in a
// vote.
void Overlay::OnClosed(Neighbour& neighbour, const Status& why) {
  const bool in_doubt = roster_.KindBetween(rank_, neighbour.rank) == LinkKind::kTcp &&
                        why.code() != Code::kInternal && Watched(neighbour) && !departed(rank_);
  if (!in_doubt) return OnFailure(neighbour, why);
  const auto twin = [&](const Neighbour& other) {
    return &other != &neighbour && other.rank == neighbour.rank && other.was_connected &&
           !other.ended;
  };
  if (std::ranges::any_of(neighbours_, twin)) return End(neighbour);
  neighbour.frames.reset();
  Dial(neighbour);
}

void Overlay::OnFailure(Neighbour& neighbour, const Status& why) {
  const How how = why.code() != Code::kPeerFailed ? How::kLost
                  : neighbour.was_connected       ? How::kDied
                                                  : How::kGone;
  Depart({neighbour.rank, how,
          fmt::format("cannot be reached from rank {}: {}", rank_, why.message())},
         nullptr);
  End(neighbour);
}

void Overlay::End(Neighbour& neighbour) {
  neighbour.ended = true;
  neighbour.frames.reset();
  CheckHeard();
}

void Overlay::CheckHeard() {
  if (std::ranges::none_of(neighbours_, [&](const Neighbour& n) { return Watched(n); })) {
    Keep(heard_, {});
  }
}

void Overlay::OnFrame(Neighbour& from, std::string_view frame) {
  if (departed(from.rank)) return;  // A dropped rank that wakes must not disturb the others.
  if (std::exchange(from.silence, {}) > kSilenceWarning) ReportSilence(from.rank, false);
  WireReader reader(frame);
  const auto type = reader.Get<Frame>();
  if (type == Frame::kHeartbeat && reader.Finished()) return;
  const int subject = reader.Get<std::int32_t>();
  const bool known = subject >= 0 && subject < roster_.size();
  if (type == Frame::kNotice) {
    const auto number = reader.Get<std::uint64_t>();
    const auto topic = reader.Get<Topic>();
    const std::string_view body = reader.GetString();
    if (known && topic <= Topic::kLinkFailure && reader.Finished()) {
      if (number <= last_notice_[subject]) return;
      last_notice_[subject] = number;
      Flood(frame, topic == Topic::kAgreement, &from);
      if (ending_) return;
      if (topic != Topic::kSilence)
        return listeners_.emit(Notice{subject, topic, std::string(body)});
      WireReader report(body);
      const int rank = report.Get<std::int32_t>();
      if (rank >= 0 && rank < roster_.size()) NoteSilence(subject, rank, report.Get<bool>());
      return;
    }
  } else if (type == Frame::kDeparture) {
    const auto how = reader.Get<How>();
    const std::string_view detail = reader.GetString();
    if (known && how <= How::kGone && reader.Finished()) {
      return Depart({subject, how, std::string(detail)}, &from);
    }
  }
  Depart({from.rank, How::kLost, fmt::format("sent rank {} a malformed frame", rank_)}, nullptr);
}

void Overlay::Flood(std::string_view frame, bool lasting, const Neighbour* except) {
  news_.Add(frame, lasting);
  for (Neighbour& neighbour : neighbours_) {
    if (&neighbour != except && neighbour.frames && Watched(neighbour))
      neighbour.frames->Queue(frame);
  }
  if (std::exchange(write_due_, true)) return;
  write_timer_.Start({}, [this] { Flush(); });
}

void Overlay::Flush() {
  write_due_ = false;
  for (Neighbour& neighbour : neighbours_) {
    if (neighbour.frames) neighbour.frames->Write();
  }
}

void Overlay::Announce(Topic topic, std::string_view body) {
  if (departed(rank_)) return;
  WireWriter frame;
  frame.Put(Frame::kNotice).Put(rank_).Put(++last_notice_[rank_]).Put(topic).PutString(body);
  Flood(frame.bytes(), topic == Topic::kAgreement, nullptr);
}

// `from` is null for what this rank has found itself.
void Overlay::Depart(Departure departure, const Neighbour* from) {
  const int rank = departure.rank;
  // Neighbours hang up on a rank that leaves or was dropped, which says nothing about them.
  if (departed(rank) || (departed(rank_) && from == nullptr)) return;
  WireWriter frame;
  frame.Put(Frame::kDeparture).Put(rank).Put(departure.how).PutString(departure.detail);
  Flood(frame.bytes(), true, from);
  if (departure.exited() && departure.how != How::kLeft && OutOfTouch()) unwitnessed_.insert(rank);
  departures_[rank] = departure;
  for (Neighbour& neighbour : neighbours_) {
    // A lost rank keeps its connections, so that it can read its fate if it wakes.
    if (neighbour.rank == rank && departure.exited()) End(neighbour);
  }
  const std::string fate = departure.how == How::kDied   ? "died"
                           : departure.how != How::kLeft ? departure.detail
                           : departure.detail.empty()    ? "left"
                                                         : "left: " + departure.detail;
  Keep(connected_, {Code::kPeerFailed, fmt::format("{} {}", roster_.Describe(rank), fate), {rank}});
  if (ending_) return;
  if (!std::exchange(repair_due_, true)) {
    repair_timer_.Start(kRepairDelay, [this] {
      repair_due_ = false;
      Connect();
    });
  }
  listeners_.emit(std::move(departure));
}

void Overlay::Leave(std::string reason, Duration patience, Promise<> heard) {
  ending_ = true;
  if (departed(rank_)) return heard.Set({});
  if (std::ranges::none_of(neighbours_, [&](const Neighbour& n) { return Watched(n); })) Connect();
  Depart({rank_, How::kLeft, std::move(reason)}, nullptr);
  timer_.Start(patience, [this] { Keep(heard_, {}); });
  heard_.emplace(std::move(heard));
  CheckHeard();
}

bool Overlay::Calm() const {
  for (int rank = 0; rank < roster_.size(); ++rank) {
    if (silent_[rank] && !departed(rank)) return false;
  }
  return !departed(rank_) && std::ranges::none_of(neighbours_, [&](const Neighbour& neighbour) {
    return Watched(neighbour) && neighbour.silence > 2 * tick_;
  });
}

void Overlay::NotePause() {
  const TimePoint now = clock_.Now();
  if (now >= paused_counts_until_) paused_ = {};
  if (const Duration gap = now - std::exchange(last_awake_, now); gap > 2 * tick_) {
    paused_ += gap;
    paused_counts_until_ = Later(now, 2 * peer_timeout_);
  }
}

// It stays so for a moment, in which the news of the other ranks comes.
bool Overlay::OutOfTouch() {
  NotePause();
  Duration silence{};
  for (const Neighbour& neighbour : neighbours_) {
    if (Watched(neighbour)) silence = std::max(silence, neighbour.silence);
  }
  if (paused_ + silence < peer_timeout_ - tick_) return false;
  paused_ = peer_timeout_;
  paused_counts_until_ = std::max(paused_counts_until_, clock_.Now() + 2 * tick_);
  return true;
}

// Silence is counted in ticks, not by the clock: when a whole job is suspended and resumed, the
// pause is one tick, and nobody is blamed for it.
void Overlay::Tick() {
  timer_.Start(tick_, [this] { Tick(); });
  NotePause();
  if (departed(rank_)) return;
  // A rank that hears nobody is most likely the one that is cut off. It keeps its suspicions to
  // itself and gives the others' verdict a head start, in case its network comes back just then.
  int several = 0;
  bool deaf = true;
  for (int other = -1; const Neighbour& neighbour : neighbours_) {
    if (!Watched(neighbour)) continue;
    several += std::exchange(other, neighbour.rank) != neighbour.rank ? 1 : 0;
    deaf &= neighbour.silence > 2 * tick_ || !neighbour.frames;
  }
  deaf &= several > 1;

  std::vector<int> newly_silent;
  for (Neighbour& neighbour : neighbours_) {
    if (!Watched(neighbour)) continue;
    if (neighbour.frames) neighbour.frames->Send(WireWriter().Put(Frame::kHeartbeat).bytes());
    const Duration before = std::exchange(neighbour.silence, neighbour.silence + tick_);
    if (before >= peer_timeout_ + (deaf ? 2 * tick_ : Duration())) {
      Depart({neighbour.rank, How::kLost,
              fmt::format(
                  "has not answered global rank {} for {:g} s (PLAIT_PEER_TIMEOUT): it is frozen "
                  "or its network is cut{}",
                  roster_.members[rank_].global_rank, Seconds(peer_timeout_),
                  neighbour.was_connected
                      ? neighbour.setback
                      : fmt::format(", so that {} cannot be reached{}",
                                    roster_.AddressOf(neighbour.rank, rank_), neighbour.setback))},
             nullptr);
    } else if (before >= kSilenceWarning) {
      newly_silent.push_back(neighbour.rank);
    }
  }
  for (const int rank : newly_silent)
    deaf ? NoteSilence(rank_, rank, true) : ReportSilence(rank, true);
}

void Overlay::ReportSilence(int rank, bool silent) {
  if (silent_[rank] == silent || ending_) return;
  Announce(Topic::kSilence, WireWriter().Put(rank).Put(silent).bytes());
  NoteSilence(rank_, rank, silent);
}

void Overlay::NoteSilence(int witness, int rank, bool silent) {
  if (rank == rank_ || departed(rank) || silent_[rank] == silent) return;
  silent_[rank] = silent;
  if (!silent) return;
  listeners_.warn(fmt::format(
      "{} has not answered rank {} for {:g} s: it is frozen, or the network between them is cut. "
      "After {:g} s (PLAIT_PEER_TIMEOUT) it is dropped.",
      roster_.Describe(rank), witness, Seconds(kSilenceWarning), Seconds(peer_timeout_)));
  Connect();
}

}  // namespace plait
