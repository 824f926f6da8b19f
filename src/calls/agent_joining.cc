// The agent's beginning and end, and what it tells `plait status`.

#include <fmt/ranges.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/try.h"
#include "calls/agent.h"
#include "node/environment.h"
#include "node/host.h"

namespace plait::calls {
namespace {

Result<std::vector<Card>> DecodeAll(std::span<const std::string> encoded) {
  std::vector<Card> cards;
  for (const std::string& bytes : encoded) {
    PLAIT_TRY(cards.emplace_back(), Card::Decode(bytes));
  }
  return cards;
}

Status CheckPair(const Card& own, const Card& other, bool near) {
  const auto mismatch = [&](std::string text) {
    return Status(Code::kMismatch, std::move(text), {other.rank});
  };
  const auto size = [](const Card& it) {
    return it.world_size > 0 ? fmt::format("a world_size of {}", it.world_size) : "no world_size";
  };
  if (other.world_size != own.world_size) {
    return mismatch(
        fmt::format("{} has {}, but this one has {}", other.Describe(), size(other), size(own)));
  }
  if (other.tls != own.tls) {
    return mismatch(fmt::format(
        "only one of {} and this one uses TLS: set PLAIT_TLS_CA and the rest on all or on none",
        other.Describe()));
  }
  if (near) return {};
  if (!own.trusts || !other.trusts) {
    return Invalid(
        "{} is on another host, and {} has neither PLAIT_TOKEN nor TLS. Whoever connects to a "
        "worker can run any code on it, so set one of those on all workers, or "
        "PLAIT_RPC_INSECURE=1 to trust the whole network",
        other.Describe(), own.trusts ? "it" : "this worker");
  }
  if (own.transport == Transport::kShm || other.transport == Transport::kShm)
    return Invalid("PLAIT_TRANSPORT is shm, but {} is on another host", other.Describe());
  return {};
}

}  // namespace

Agent::Agent(Doorbell doorbell, const Options& options, Settings settings,
             std::shared_ptr<Node> node)
    : Dispatcher(std::move(doorbell), options.threads),
      settings_(std::move(settings)),
      node_(std::move(node)),
      mesh_(node_->Make<Mesh>(node_->platform(), settings_, directory_, MeshHooks())) {
  const std::string store_host = NumericHost(options.store_host);
  card_ = {.name = options.name,
           .rank = options.rank,
           .world_size = options.world_size,
           .pid = getpid(),
           .transport = settings_.transport,
           .tls = settings_.tls != nullptr,
           .trusts = options.insecure || settings_.tls || !settings_.token.empty(),
           .addresses = HashOfAddresses(),
           .host_name = HostName(),
           .host_id = HostId(),
           .store_host = IsOwnHost(store_host) ? "" : store_host,
           .salt = SystemRandom().Bytes(16)};
}

Agent::~Agent() { Close("it dropped its agent"); }

Result<std::shared_ptr<Agent>> Agent::Create(const Options& options) {
  PLAIT_TRY(Settings settings, Settings::FromEnvironment());
  if (constexpr const char* kName = "TP_SOCKET_IFNAME"; IsSet(kName) && !IsSet("PLAIT_IFNAME")) {
    PLAIT_TRY(settings.interfaces, SelectInterfaces(kName, Variable(kName), Interfaces()));
  }
  if (options.world_size > kMostWorkers) {
    return Invalid("world_size is {}, but the limit is {}", options.world_size, kMostWorkers);
  }
  SetLogLevel(settings.log_level);
  SetMemoryAside();
  PLAIT_TRY(Tracer * tracer, Tracer::Open(settings.trace_folder, "worker " + options.name));
  PLAIT_TRY(std::shared_ptr<Node> node, Node::OfThisProcess());
  PLAIT_TRY(Doorbell doorbell, Doorbell::Create());
  // A forked child has none of its threads, which may have held its locks.
  const std::shared_ptr<Agent> agent(
      new Agent(std::move(doorbell), options, std::move(settings), std::move(node)),
      [](Agent* it) { delete (it->inherited() ? nullptr : it); });
  agent->tracer_ = tracer;
  PLAIT_TRY(agent->card_.unix_address, agent->mesh_->ListenOnUnix());
  return agent;
}

Result<bool> Agent::Check(std::span<const std::string> encoded) const {
  PLAIT_TRY(const std::vector<Card> cards, DecodeAll(encoded));
  bool spans_hosts = false;
  std::map<std::string_view, const Card*> names;
  for (const Card& card : cards) {
    const bool near = card.IsNear(card_);
    spans_hosts |= !near;
    PLAIT_RETURN_IF_ERROR(CheckPair(card_, card, near));
    const Card& first = *names.try_emplace(card.name, &card).first->second;
    if (card_.world_size > 0 && &first != &card) {
      return Invalid("the name \"{}\" is not unique: rank {} and rank {} both have it", card.name,
                     first.rank, card.rank);
    }
  }
  return spans_hosts;
}

Status Agent::ListenToOtherHosts(std::span<const std::string> encoded) {
  if (!card_.trusts || card_.transport == Transport::kShm) return {};
  // On the store's host its name may mean loopback, or nothing. The others know better.
  PLAIT_TRY(const std::vector<Card> cards, DecodeAll(encoded));
  std::string toward = card_.store_host;
  for (const Card& card : cards) toward = toward.empty() ? card.store_host : toward;
  const Result<std::string> host = OutwardHost(settings_.interfaces, toward);
  // A host without a network may have a group of its own, which workers join and leave.
  if (!host.ok()) return card_.world_size == 0 && toward.empty() ? Status() : host.status();
  PLAIT_TRY(card_.tcp_address, mesh_->ListenOnTcp(*host));
  return {};
}

Status Agent::Join(std::span<const std::string> encoded, PeerId self) {
  if (self >= kMostRanks) return Invalid("{} workers have joined this group, the limit", self);
  PLAIT_TRY(std::vector<Card> cards, DecodeAll(encoded));
  self_ = self;
  trace_scope_ = Hash().AddAll(cards.at(0).salt).value();
  cards.at(self) = card_;
  Log(LogLevel::kInfo, "{} joins; see `plait status {}`", card_.Describe(), card_.unix_address);
  {
    const Visit visit(*this);
    references_.emplace(self, ReferenceHooks());
    WakeAt(next_beat_ = SystemClock().Now());
    OnMesh([cards = std::move(cards), self](Mesh& mesh) { mesh.Join(cards, self); });
  }
  return Start();
}

std::optional<Status> Agent::AwaitJoined(TimePoint until) {
  const Visit visit(*this);
  const auto done = [&] {
    mutex_.AssertHeld();
    return joined_.has_value();
  };
  Await(kAnyChange, done, until, false);
  return stopped() ? Closed() : joined_;
}

Mesh::Hooks Agent::MeshHooks() {
  // Each runs on the node's thread, and hands its news to whoever polls.
  const auto mail = [this](auto task) {
    return [this, task](auto... news) {
      Mail(
          [this, task, held = std::make_shared<std::tuple<decltype(news)...>>(std::move(news)...)] {
            std::apply(task, std::move(*held));
          },
          false);
    };
  };
  return {
      .on_joined = mail([this](const Status& outcome) PLAIT_UNCHECKED {
        joined_ = outcome;
        Notify(kAnyChange);
      }),
      .on_listed = mail([this](PeerId id) PLAIT_UNCHECKED { references_->OnJoined(id); }),
      .on_lost = mail([this](PeerId id, const Status& fate) PLAIT_UNCHECKED { OnLost(id, fate); }),
      .on_link = mail([this](PeerId id, std::unique_ptr<Link> link) PLAIT_UNCHECKED {
        Log(LogLevel::kDebug, "{} link to {}", link->kind(), directory_.At(id).card.Describe());
        if (!lost_.contains(id)) StreamTo(id).Attach(std::move(link));
      }),
      .on_announcement = mail(
          [this](PeerId id, const std::string& inbox, const std::string& text) PLAIT_UNCHECKED {
            Envelope post = {.kind = Envelope::Kind::kOpeningPost, .name = text};
            OnPost(id, inbox, std::move(post));
          }),
      .describe = mail([this](const std::function<void(Mesh::Activity)>& answer) PLAIT_UNCHECKED {
        OnMesh([answer, activity = Describe()](Mesh& /*mesh*/) { answer(activity); });
      })};
}

std::optional<std::uint64_t> Agent::AwaitIdle(TimePoint until, bool leaving) {
  if (inherited()) return 0;
  const Visit visit(*this);
  const auto idle = [&] {
    mutex_.AssertHeld();
    if (unanswered_ > 0 || !untaken_.empty() || !queue().Idle(Lane::kOwn)) return false;
    leaving_ |= leaving;
    return !leaving || std::ranges::all_of(requests_, [&](const auto& request) {
      mutex_.AssertHeld();
      return lost_.contains(request.second.from);
    });
  };
  return Await(kAnyChange, idle, until, false) || stopped() ? std::optional(calls_made_)
                                                            : std::nullopt;
}

void Agent::Close(std::string_view reason) {
  if (inherited()) return;
  const MutexLock closing(closing_);
  if (!mesh_) return;
  Stop();
  {
    // What has been sent should arrive, but a worker that takes nothing must not hold this one up.
    constexpr Duration kPatience = std::chrono::seconds(1);
    const Visit visit(*this);
    for (TimePoint moved_at = SystemClock().Now(); SystemClock().Now() < moved_at + kPatience;) {
      if (references_) RunMail();
      bool unsent = false;
      bool moved = false;
      for (auto& [id, peer] : peers_) {
        EnvelopeStream& stream = *peer.stream;
        const bool backlogged = stream.backlogged();
        moved |= stream.Poll(arrived_) && backlogged;
        unsent |= stream.broken().ok() &&
                  (stream.backlogged() || (stream.link() != nullptr && stream.link()->Draining()));
      }
      arrived_.clear();
      if (!unsent) break;
      moved ? void(moved_at = SystemClock().Now())
            : std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
  // In one task, or it might take the others' hanging up for their death.
  node_->platform().scheduler.Run([&] { std::unique_ptr<Mesh>(mesh_.release())->Leave(reason); });
  {
    const Visit visit(*this);
    for (const auto& [call, pending] : calls_) {
      if (pending.span != 0 && !pending.response) tracer_->End(pending.span, Closed());
    }
    if (references_) RunMail();  // It may hold links.
    peers_.clear();
    parked_.clear();
    inboxes_.clear();
  }
  node_.reset();
}

Agent::Counts Agent::counts() {
  if (inherited()) return {};
  const Visit visit(*this);
  return {calls_.size(), requests_.size(), references_->owned(), references_->held(),
          inboxes_.size()};
}

Mesh::Activity Agent::Describe() {
  constexpr std::size_t kMostShown = 3;
  const TimePoint now = SystemClock().Now();
  std::vector<std::string> parts;
  // Each has when it began, its function, and the other worker.
  const auto list = [&](std::string_view verb, std::string_view preposition,
                        std::vector<std::tuple<TimePoint, std::string_view, PeerId>> calls) {
    const std::size_t shown = std::min(calls.size(), kMostShown);
    std::ranges::partial_sort(calls, calls.begin() + static_cast<std::ptrdiff_t>(shown));
    std::vector<std::string> texts;
    for (const auto& [began, name, peer] : std::span(calls).first(shown)) {
      texts.push_back(fmt::format("{} {} \"{}\" for {:.0f} s", name, preposition,
                                  directory_.At(peer).card.name, Seconds(now - began)));
    }
    if (calls.size() > shown) texts.push_back(fmt::format("and {} more", calls.size() - shown));
    if (shown > 0) parts.push_back(fmt::format("{} {}", verb, fmt::join(texts, ", ")));
  };
  std::vector<std::tuple<TimePoint, std::string_view, PeerId>> served;
  std::vector<std::tuple<TimePoint, std::string_view, PeerId>> made;
  for (const auto& [number, request] : requests_) {
    if (request.began != kNever) served.emplace_back(request.began, request.name, request.from);
  }
  for (const auto& [call, pending] : calls_) {
    if (!pending.response) made.emplace_back(pending.began, pending.name, pending.to);
  }
  const std::size_t queued = requests_.size() - served.size();
  list("runs", "from", std::move(served));
  if (queued > 0) parts.push_back(fmt::format("has {} queued", queued));
  list("calls", "on", std::move(made));
  for (const auto& [name, inbox] : inboxes_) {
    if (inbox.waiters > 0 && !name.starts_with('.') && parts.size() < 2 * kMostShown)
      parts.push_back("waits in " + name);
  }
  std::set<std::string_view> kinds;
  for (const auto& [id, peer] : peers_) {
    if (peer.stream->link() != nullptr) kinds.insert(peer.stream->link()->kind());
  }
  return {kinds.empty() ? "-" : fmt::format("{}", fmt::join(kinds, ", ")),
          parts.empty() ? "in no call" : fmt::format("{}", fmt::join(parts, "; "))};
}

}  // namespace plait::calls
