#include "calls/mesh.h"

#include <algorithm>

#include "base/try.h"
#include "base/wording.h"
#include "membership/overlay.h"
#include "node/host.h"

namespace plait::calls {
namespace {

constexpr int kMostDialsAtOnce = 64;
constexpr Duration kBenefitOfDoubt = std::chrono::milliseconds(500);

}  // namespace

Mesh::Mesh(Platform platform, Settings settings, Directory& directory, Hooks hooks)
    : platform_(platform),
      settings_(std::move(settings)),
      tick_(TickFor(settings_.peer_timeout)),
      directory_(directory),
      hooks_(std::move(hooks)),
      unix_(platform),
      tcp_(platform),
      broker_(platform.scheduler, unix_,
              {.ucx_ports = {settings_.first_port, settings_.last_port},
               .on_settled = [this](LinkBroker::Id id, auto link,
                                    const Socket* /*stream*/) { OnLink(id, std::move(link)); },
               .on_setback = [](LinkBroker::Id /*id*/, const Status& /*why*/) {}}),
      ticker_(platform.scheduler),
      status_service_(std::bind_front(&Mesh::TakeSurvey, this)),
      survey_timer_(platform.scheduler) {}

Result<std::string> Mesh::ListenOnUnix() {
  return unix_.Listen("unix:plait-rpc-" + Hex(platform_.random.Bytes(12)));
}

Result<std::string> Mesh::ListenOnTcp(std::string_view host) {
  PLAIT_TRY(tcp_address_, ListenOnFreePort(host, settings_,
                                           [&](std::string_view at) { return tcp_.Listen(at); }));
  return tcp_address_;
}

// The members' verdict on a silent worker should come before a newcomer gives up on it.
Handshake::Terms Mesh::TermsWith(std::string secret) const {
  return {std::move(secret), settings_.peer_timeout + 3 * tick_, kProtocolVersion, settings_.tls};
}

void Mesh::OpenTcp() {
  tcp_.Open(TermsWith(tcp_secret_), std::bind_front(&Mesh::Accept, this), kMostWorkers);
}

void Mesh::Send(PeerId id, const WireWriter& frame) {
  const auto peer = peers_.find(id);
  if (peer != peers_.end() && peer->second.control) peer->second.control->Send(frame.bytes());
}

void Mesh::Broadcast(const WireWriter& frame) {
  for (const auto& [id, peer] : peers_) Send(id, frame);
}

void Mesh::Join(std::vector<Card> cards, PeerId self) {
  self_ = self;
  own_ = cards[self];
  secret_ = fmt::format("calls {} {}", Hex(cards[0].salt), settings_.token);
  tcp_secret_ = own_.trusts ? secret_ : platform_.random.Bytes(32);
  for (PeerId id = 0; id < cards.size(); ++id) {
    directory_.Add(id, std::move(cards[id]));
    if (id != self) peers_[id];
    if (id < self) undialled_.push_back(id);
  }
  directory_.Admit(self);
  unix_.Open(TermsWith(secret_), std::bind_front(&Mesh::Accept, this), kMostWorkers);
  OpenTcp();
  ticker_.Start(tick_, [this] { Tick(); });
  DialMore();
  Advance();
}

// The latest come first: they are the likeliest to live, and their welcome lists the dead.
void Mesh::DialMore() {
  while (joining_ && dialling_ < kMostDialsAtOnce && !undialled_.empty()) {
    const PeerId id = undialled_.back();
    undialled_.pop_back();
    if (!peers_.contains(id)) continue;
    const Card card = directory_.At(id).card;
    const bool near = card.IsNear(own_);
    if (!near && !(own_.trusts && card.tcp_address.starts_with("tcp:"))) {
      EndJoining({Code::kUnavailable, card.Describe() + " takes no calls from other hosts"});
      return;
    }
    ++dialling_;
    unix_.Dial(near ? card.unix_address : card.tcp_address,
               {Purpose::kOverlay, static_cast<int>(self_), static_cast<int>(id)},
               std::bind_front(&Mesh::OnDialled, this, id), [this, id](const Status& why) {
                 return why.code() == Code::kUnavailable && peers_.contains(id);
               });
  }
}

void Mesh::OnDialled(PeerId id, Result<Connection> connection) {
  --dialling_;
  if (!peers_.contains(id)) return DialMore();
  const Status& why = connection.status();
  if (why.ok()) {
    Attend(id, std::move(connection->socket));
    Send(id, WireWriter().Put(Frame::kHello).PutString(own_.Encode()));
  } else if (why.code() == Code::kPeerFailed) {
    Lose(id, "died");
  } else if (const Card card = directory_.At(id).card;
             own_.world_size == 0 && !welcomed_ && why.code() == Code::kDeadlineExceeded) {
    Lose(id, "does not answer, and nor does any other worker");
  } else {
    const std::string& address = card.IsNear(own_) ? card.unix_address : card.tcp_address;
    EndJoining(
        {why.code(),
         fmt::format("{} cannot be reached at {}: {}", card.Describe(), address, why.message()),
         {card.rank}});
  }
  DialMore();
}

void Mesh::Accept(Connection connection) {
  const auto [purpose, from, to] = connection.introduction;
  if (purpose == Purpose::kStatus) return status_service_.Serve(std::move(connection.socket));
  // A dead worker's port may have become this one's.
  if (to != static_cast<int>(self_) || from <= to || from >= kMostRanks) return;
  const auto id = static_cast<PeerId>(from);
  if (LinkBroker::IsLink(purpose) && peers_.contains(id))
    return broker_.Take(id, std::move(connection));
  if (purpose == Purpose::kOverlay && !peers_[id].control) Attend(id, std::move(connection.socket));
}

void Mesh::Attend(PeerId id, std::unique_ptr<Socket> socket) {
  Peer& peer = peers_.at(id);
  peer.silence = {};
  peer.control = std::make_unique<FrameSocket>(
      std::move(socket), std::bind_front(&Mesh::OnFrame, this, id), [this, id](const Status& why) {
        why.code() == Code::kPeerFailed
            ? Lose(id, "died")
            : Evict(id, fmt::format("has lost its connection to worker \"{}\": {}", own_.name,
                                    why.message()));
      });
}

void Mesh::OnFrame(PeerId id, std::string_view frame) {
  Peer& peer = peers_.at(id);
  peer.silence = {};
  WireReader reader(frame);
  switch (reader.Get<Frame>()) {
    case Frame::kHello:
      return OnHello(id, reader.GetString());
    case Frame::kWelcome:
      return OnWelcome(id, reader);
    case Frame::kRefusal:
      return EndJoining(reader.GetStatus());
    case Frame::kReady:
      peer.stage = Stage::kReady;
      return Advance();
    case Frame::kConfirmation:
      peer.stage = Stage::kMember;
      directory_.Admit(id);
      return Advance();
    case Frame::kHeartbeat:
      return;
    case Frame::kKnock:
      return OpenLink(id);
    case Frame::kVerdict: {
      const auto about = reader.Get<PeerId>();
      const std::string fate(reader.GetString());
      if (about == self_) return LoseAll("has dropped this worker, which " + fate);
      Send(about, WireWriter().PutRaw(frame));
      return Lose(about, fate);
    }
    case Frame::kGoodbye:
      return Lose(id, std::string(reader.GetString()));
    case Frame::kAnnouncement: {
      std::string inbox(reader.GetString());
      return hooks_.on_announcement(id, std::move(inbox), std::string(reader.GetString()));
    }
    case Frame::kQuestion:
      return hooks_.describe([this, id](const Activity& activity) {
        Send(id, WireWriter().Put(Frame::kAnswer).PutString(activity[0]).PutString(activity[1]));
      });
    case Frame::kAnswer:
      return OnActivity(id, {std::string(reader.GetString()), std::string(reader.GetString())});
  }
  Evict(id, fmt::format("sent worker \"{}\" a malformed frame", own_.name));
}

void Mesh::OnHello(PeerId id, std::string_view bytes) {
  const Result<Card> card = Card::Decode(bytes);
  Status refusal = card.ok() ? CheckUnique(id, *card) : card.status();
  // UCX is for between hosts. A group on one host uses it too, so that it can be tried out.
  const auto forces_tcp = [&](const Card& it) {
    return it.transport == Transport::kTcp ||
           (it.transport == Transport::kUcx && it.tcp_address.empty());
  };
  const bool shares_memory =
      refusal.ok() && card->IsNear(own_) && !forces_tcp(own_) && !forces_tcp(*card);
  if (refusal.ok() && !shares_memory && tcp_address_.empty()) {
    refusal = ListenOnTcp("127.0.0.1").status().WithContext(own_.Describe());
    OpenTcp();
  }
  if (!refusal.ok()) {
    Send(id, WireWriter().Put(Frame::kRefusal).PutStatus(refusal));
    if (own_.world_size > 0) EndJoining(refusal);
    return lost_.contains(id) ? void(peers_.erase(id)) : Lose(id, "was refused");
  }
  directory_.Add(id, *card);
  peers_.at(id).stage = Stage::kListed;
  hooks_.on_listed(id);
  WireWriter welcome;
  welcome.Put(Frame::kWelcome).PutString(shares_memory ? own_.unix_address : tcp_address_);
  welcome.PutString(shares_memory || own_.trusts ? "" : tcp_secret_);
  welcome.Put(static_cast<std::uint32_t>(lost_.size()));
  for (const PeerId dead : lost_) welcome.Put(dead);
  Send(id, welcome);
}

Status Mesh::CheckUnique(PeerId id, const Card& card) const {
  if (lost_.contains(id)) return {Code::kPeerFailed, "the others have dropped this worker"};
  if (own_.world_size > 0) return {};  // All have compared all the cards.
  int live = 0;
  for (const auto& [other, entry] : directory_.entries()) {
    const auto peer = peers_.find(other);
    if (other != self_ && (peer == peers_.end() || peer->second.stage == Stage::kStranger))
      continue;
    ++live;
    if (entry.card.name == card.name || entry.card.rank == card.rank) {
      return Invalid("the {} is not unique: {} has it too",
                     entry.card.name == card.name ? fmt::format("name \"{}\"", card.name)
                                                  : fmt::format("rank {}", card.rank),
                     entry.card.Describe());
    }
  }
  return live < kMostWorkers ? Status() : Invalid("the group has {} workers, the limit", live);
}

void Mesh::OnWelcome(PeerId id, WireReader& reader) {
  Peer& peer = peers_.at(id);
  const std::string address(reader.GetString());
  const std::string secret(reader.GetString());
  const bool ucx = own_.transport == Transport::kUcx && address.starts_with("tcp:");
  peer.route = {
      TermsWith(secret.empty() ? secret_ : secret),
      {address},
      {ucx ? Purpose::kUcxLink : Purpose::kLink, static_cast<int>(self_), static_cast<int>(id)},
      true};
  peer.stage = Stage::kListed;
  welcomed_ = true;
  hooks_.on_listed(id);
  for (auto left = std::min<std::uint32_t>(reader.Get<std::uint32_t>(), kMostRanks); left > 0;
       --left) {
    // In a fixed group, one that has shut down already may still have a welcome on its way.
    const auto dead = reader.Get<PeerId>();
    if (dead != self_ && own_.world_size == 0) Lose(dead, "had left before this worker joined");
  }
  Advance();
}

void Mesh::Advance() {
  const auto all = [&](auto first, auto last, Stage stage) {
    return std::all_of(first, last, [&](const auto& it) { return it.second.stage >= stage; });
  };
  const auto later = peers_.upper_bound(self_);
  if (!ready_) {
    if (!joining_ || !all(peers_.begin(), later, Stage::kListed)) return;
    ready_ = true;
    for (auto it = peers_.begin(); it != later; ++it)
      Send(it->first, WireWriter().Put(Frame::kReady));
  }
  for (auto it = later; it != peers_.end(); ++it) {
    if (it->second.stage != Stage::kReady) continue;
    it->second.stage = Stage::kMember;
    directory_.Admit(it->first);
    Send(it->first, WireWriter().Put(Frame::kConfirmation));
  }
  if (joining_ && all(peers_.begin(), own_.world_size > 0 ? peers_.end() : later, Stage::kMember))
    EndJoining({});
}

void Mesh::EndJoining(const Status& outcome) {
  if (std::exchange(joining_, false)) hooks_.on_joined(outcome);
}

void Mesh::OpenLink(PeerId id) {
  const auto peer = peers_.find(id);
  if (id > self_) return Send(id, WireWriter().Put(Frame::kKnock));
  if (peer != peers_.end() && !peer->second.route.addresses.empty())
    broker_.Dial(id, std::exchange(peer->second.route, {}));
}

void Mesh::OnLink(PeerId id, Result<std::unique_ptr<Link>> link) {
  if (link.ok()) return hooks_.on_link(id, *std::move(link));
  const std::string_view why = link.status().message();
  if (link.status().code() != Code::kResourceExhausted) {
    return Suspect(id, fmt::format("cannot be reached from worker \"{}\": {}", own_.name, why));
  }
  // The fault is this worker's, so it is this one that goes.
  Leave(fmt::format("it cannot open a link: {}", why));
  LoseAll(fmt::format("is out of reach, since this worker cannot open a link: {}", why));
}

void Mesh::Announce(std::string_view inbox, std::string_view text) {
  Broadcast(WireWriter().Put(Frame::kAnnouncement).PutString(inbox).PutString(text));
}

void Mesh::Leave(std::string_view reason) {
  constexpr std::size_t kLongest = 4096;
  const std::string fate =
      reason.empty() ? "has shut down" : fmt::format("left: {}", reason.substr(0, kLongest));
  Broadcast(WireWriter().Put(Frame::kGoodbye).PutString(fate));
}

// Silence is counted in ticks, not by the clock, so that a worker that was itself suspended blames
// nobody.
void Mesh::Tick() {
  ticker_.Start(tick_, [this] { Tick(); });
  Broadcast(WireWriter().Put(Frame::kHeartbeat));
  std::vector<PeerId> silent;
  bool hears_any = false;
  for (auto& [id, peer] : peers_) {
    if (id < self_ && !peer.control) continue;  // Dialling has a timeout of its own.
    const Duration before = std::exchange(peer.silence, peer.silence + tick_);
    hears_any |= before <= 2 * tick_;
    if (before >= settings_.peer_timeout) {
      silent.push_back(id);
    } else if (before >= kSilenceWarning && before - tick_ < kSilenceWarning) {
      Log(LogLevel::kWarning,
          "{} has not answered worker \"{}\" for {:g} s: it is frozen, or the network between them "
          "is cut. After {:g} s (PLAIT_PEER_TIMEOUT) it is dropped. See `plait status {}`.",
          directory_.At(id).card.Describe(), own_.name, Seconds(kSilenceWarning),
          Seconds(settings_.peer_timeout), own_.unix_address);
    }
  }
  // One that hears nobody is most likely the one that is cut off, and must not evict the others.
  const bool deaf = !hears_any && peers_.size() > 1;
  const std::string fate = fmt::format(
      "has not answered worker \"{}\" for {:g} s (PLAIT_PEER_TIMEOUT): it is frozen or its network "
      "is cut",
      own_.name, Seconds(settings_.peer_timeout));
  if (deaf && !silent.empty()) {
    Leave("it has heard no other worker for too long");
    return LoseAll(fate);
  }
  for (const PeerId id : silent) Evict(id, fate);
}

void Mesh::Suspect(PeerId id, std::string fate) {
  const auto peer = peers_.find(id);
  if (peer == peers_.end()) return id == self_ ? void() : Lose(id, fate);
  if (peer->second.suspicion) return;
  peer->second.suspicion = std::make_unique<Timer>(platform_.scheduler);
  peer->second.suspicion->Start(kBenefitOfDoubt,
                                [this, id, fate = std::move(fate)] { Evict(id, fate); });
}

void Mesh::Evict(PeerId id, const std::string& fate) {
  if (joining_ && id < self_) {
    const Card card = directory_.At(id).card;
    return EndJoining(
        {Code::kPeerFailed, fmt::format("{} {}", card.Describe(), fate), {card.rank}});
  }
  Broadcast(WireWriter().Put(Frame::kVerdict).Put(id).PutString(fate));
  Lose(id, fate);
}

void Mesh::Lose(PeerId id, std::string_view fate) {
  const auto peer = peers_.extract(id);
  const std::optional<Status> status = directory_.MarkLost(id, fate);
  if (!status) return;
  lost_.insert(id);
  broker_.Drop(id);
  if (!joining_) Log(LogLevel::kInfo, "{}", status->message());
  if (own_.world_size > 0 && peer && peer.mapped().stage != Stage::kMember) EndJoining(*status);
  hooks_.on_lost(id, *status);
  Advance();
}

void Mesh::LoseAll(std::string_view fate) {
  EndJoining({Code::kPeerFailed, fmt::format("another worker {}", fate)});
  while (!peers_.empty()) Lose(peers_.begin()->first, fate);
}

void Mesh::TakeSurvey(StatusService::Answer answer) {
  survey_.visitors.push_back(std::move(answer));
  if (survey_.visitors.size() > 1) return;
  survey_timer_.Start(std::chrono::seconds(1), [this] { EndSurvey(); });
  Broadcast(WireWriter().Put(Frame::kQuestion));
  hooks_.describe(std::bind_front(&Mesh::OnActivity, this, self_));
}

void Mesh::OnActivity(PeerId id, Activity activity) {
  if (survey_.visitors.empty()) return;
  survey_.answers[id] = std::move(activity);
  if (survey_.answers.size() > peers_.size()) EndSurvey();
}

void Mesh::EndSurvey() {
  survey_timer_.Stop();
  Survey survey = std::exchange(survey_, {});
  std::vector<std::vector<std::string>> rows = {{"name", "rank", "host", "pid", "links", "state"}};
  std::map<std::string, Directory::Entry> latest;
  std::map<std::string, Activity> activities;
  for (auto& [id, entry] : directory_.entries()) {
    if (!entry.member && !entry.fate.ok()) continue;
    const std::string_view fate = entry.fate.message();
    activities[entry.card.name] =
        !entry.fate.ok()
            ? Activity{"-", std::string(fate.substr(entry.card.Describe().size() + 1))}
            : survey.answers.try_emplace(id, Activity{"-", "does not answer"}).first->second;
    latest[entry.card.name] = std::move(entry);
  }
  for (const auto& [name, entry] : latest) {
    rows.push_back({name, std::to_string(entry.card.rank), entry.card.host_name,
                    std::to_string(entry.card.pid), activities[name][0], activities[name][1]});
  }
  for (const StatusService::Answer& answer : survey.visitors)
    answer(fmt::format("Python calls between {} workers", peers_.size() + 1), rows);
}

}  // namespace plait::calls
