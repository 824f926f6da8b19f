#include "sim/elastic_job.h"

#include <fmt/format.h>

#include "collective/calls.h"

namespace plait::sim {
namespace {

Roster::Member EntryOf(int id, const Runtime& node) {
  return {.host_name = fmt::format("h{}", id / 2),
          .pid = id,
          .host = id / 2,
          .task = id,
          .transport = Transport::kTcp,
          .unix_address = node.address(),
          .tcp_address = node.address(),
          .global_rank = id,
          .host_id = fmt::format("h{}", id / 2)};
}

Platform PlatformOf(Process& process) { return {process.main(), process.main(), process.main()}; }

}  // namespace

ElasticJob::ElasticJob(std::uint64_t seed, int size) : world_(seed) {
  const auto roster = std::make_shared<Roster>(Roster{.secret = "token and salt"});
  for (int id = 0; id < size; ++id)
    roster->members.push_back(EntryOf(id, ranks_.emplace_back(world_, id).process.first()));
  for (Rank& rank : ranks_) Enter(rank, rank.process.first(), {roster, rank.id});
}

ElasticJob::~ElasticJob() {
  for (Rank& rank : ranks_) rank.process.Kill();
  world_.Clear();
}

template <typename T, typename Next>
void ElasticJob::Then(Rank& rank, const Future<T>& future, const Next& next) {
  future.OnReady([&rank, next](const auto& outcome) {
    if (!rank.process.killed()) rank.process.main().Post([next, outcome] { next(outcome); });
  });
}

ElasticJob::Rank& ElasticJob::AddNewcomer(std::string token) {
  Rank& rank = ranks_.emplace_back(world_, static_cast<int>(ranks_.size()));
  rank.process.main().Post([this, &rank, token = std::move(token)] { Dial(rank, token); });
  return rank;
}

void ElasticJob::Dial(Rank& rank, const std::string& token) {
  const auto again = [this, &rank, token](Duration pause) {
    rank.client.reset();
    rank.process.main().After(pause, [this, &rank, token] { Dial(rank, token); });
  };
  JoinClient& client =
      rank.client.emplace(PlatformOf(rank.process), Handshake::Terms{token, kPeerTimeout});
  Then(rank, client.Dial(addresses_),
       [this, &rank, &client, again](const Result<JoinClient::Answer>& answer) {
         if (answer.status().code() == Code::kMismatch) return void(rank.failure = answer.status());
         if (!answer.ok()) return again(std::chrono::seconds(2));
         Runtime& node = rank.process.AddNode();
         Then(rank, client.Apply({EntryOf(rank.id, node), Reach::kOutward}),
              [this, &rank, &node, again](const Result<JoinClient::Admission>& admission) {
                if (admission.ok()) return Enter(rank, node, admission->survivors);
                node.Close("");
                again({});
              });
       });
}

void ElasticJob::Record(const std::string& key, const Roster& roster) {
  std::string text = roster.secret;
  for (const Roster::Member& it : roster.members)
    text += fmt::format(" {}:{}:{}", it.tcp_address, it.global_rank, it.host);
  if (const std::string& known = known_.emplace(key, text).first->second; known != text)
    violation_ = fmt::format("{} is both [{}] and [{}]", key, known, text);
}

void ElasticJob::Enter(Rank& rank, Runtime& node, const Survivors& survivors) {
  Record("the epoch " + survivors.roster->epoch, *survivors.roster);
  if (survivors.roster->members[survivors.rank].pid != rank.id)
    violation_ = "a rank has another's place";
  const JoinOffer offer = {.reach = Reach::kOutward};
  rank.client.reset();
  if (rank.service) {
    rank.service->BeginEpoch("world", survivors, offer);
  } else {
    rank.service.emplace(PlatformOf(rank.process), Handshake::Terms{"token", kPeerTimeout}, offer);
    (void)rank.service->Listen(addresses_.emplace_back(fmt::format("sim:{}.join", rank.id)));
  }
  (void)node.Connect(survivors.roster, survivors.rank);
  if (rank.node != nullptr) rank.node->Close("it has shrunk the group", !survivors.dropped.empty());
  rank.node = &node;
  rank.roster = survivors.roster;
  rank.summed_at = TimePoint::min();
  Step(rank);
}

void ElasticJob::Step(Rank& rank) {
  rank.sum = {rank.id};
  const Tensor x = Tensor::Of(rank.sum);
  const CallOptions options;
  const Calls calls = {rank.node->group().rank, rank.roster->size(), options};
  Then(rank, rank.node->Start(calls.AllReduce(x, x, ReduceOp::kSum)),
       [this, &rank, began = world_.now()](const Status& status) {
         if (!status.ok()) return Agree(rank, false);
         for (const Roster::Member& member : rank.roster->members) rank.sum[0] -= member.pid;
         if (rank.sum[0] != 0) violation_ = fmt::format("rank {} got a wrong sum", rank.id);
         rank.summed_at = began;
         rank.process.main().After(between_steps, [this, &rank] { Poll(rank); });
       });
}

void ElasticJob::Poll(Rank& rank) {
  rank.wanted = {static_cast<std::uint8_t>(rank.service.value().wanted())};
  const Tensor x = Tensor::Of(rank.wanted);
  const CallOptions options;
  const Calls calls = {rank.node->group().rank, rank.roster->size(), options};
  Then(rank, rank.node->Start(calls.Poll(x)), [this, &rank](const Status& status) {
    status.ok() && rank.wanted[0] == 0 ? Step(rank) : Agree(rank, status.ok());
  });
}

void ElasticJob::Agree(Rank& rank, bool grows) {
  Runtime& heir = rank.process.AddNode();
  std::optional<std::vector<Roster::Member>> newcomers;
  if (grows) newcomers = rank.service.value().Newcomers(Reach::kOutward);
  Then(rank, rank.node->Shrink(heir, newcomers),
       [this, &rank, &heir, grows](const Result<Survivors>& survivors) {
         if (!survivors.ok()) {
           rank.failure = survivors.status();
           rank.service.reset();
           rank.node->Close(rank.failure.message());
           return heir.Close("");
         }
         if (survivors->newcomers > 0 && !grows)
           violation_ = "a rank that only shrank got newcomers";
         Record("the successor of " + rank.roster->epoch, *survivors->roster);
         Enter(rank, heir, *survivors);
       });
  if (on_agreement) on_agreement();
}

bool ElasticJob::Settled(TimePoint since) const {
  const auto living = std::ranges::count_if(ranks_, &Rank::alive);
  const auto member =
      std::ranges::find_if(ranks_, [](const Rank& it) { return it.alive() && it.roster; });
  return member == ranks_.end() || std::ranges::all_of(ranks_, [&](const Rank& it) {
           return !it.alive() || (it.roster && it.roster->epoch == member->roster->epoch &&
                                  it.roster->size() == living && it.summed_at >= since);
         });
}

}  // namespace plait::sim
