#include "remote/worker/worker.h"

#include <algorithm>

namespace plait::eager {
namespace {

Status Stopping() { return {Code::kUnavailable, "the worker was stopped"}; }

std::vector<std::string> NamesOfCpus(const Worker::Identity& identity) {
  std::vector<std::string> names(identity.devices);
  for (int index = 0; std::string & name : names)
    name = fmt::format("{}/device:CPU:{}", identity.task, index++);
  return names;
}

}  // namespace

Worker::Worker(Scheduler& scheduler, Platform node, kernels::Compute& compute,
               const Settings& settings, Identity identity,
               std::shared_ptr<const kernels::Registry> registry, const std::function<void()>& wake)
    : scheduler_(scheduler),
      compute_(compute),
      identity_(std::move(identity)),
      registry_(std::move(registry)),
      ledger_(std::make_shared<Ledger>(identity_.memory_limit)),
      gpu_ledger_(std::make_shared<Ledger>(SIZE_MAX)),
      state_(std::make_unique<table::Service>(ledger_, NamesOfCpus(identity_), identity_.data_dir,
                                              [this](table::Origin origin) {
                                                const auto context = contexts_.find(origin.context);
                                                return context == contexts_.end() ||
                                                       context->second->HasEnded(origin.item);
                                              })),
      peer_pool_(scheduler, node, settings, identity_.host_id,
                 {ledger_,
                  [this](rendezvous::StepId id) {
                    const auto context = contexts_.find(id.context);
                    return context == contexts_.end() ? nullptr
                                                      : context->second->FindTable(id.step);
                  },
                  wake, [post = compute.Poster(), wake] { post(wake); }},
                 [this](std::uint64_t peer, const Status& cause) {
                   for (const auto& [id, context] : contexts_) context->OnBrokenLink(peer, cause);
                 }) {
  // Whether a client that has stopped is given up is for its lease to say.
  peer_pool_.Excuse([this, patience = settings.peer_timeout / 2](std::uint64_t peer) {
    return std::ranges::any_of(contexts_, [&](const auto& entry) {
      return entry.second->IsSilent(peer, scheduler_.Now() - patience);
    });
  });
  for (int index = 0; std::string & name : NamesOfCpus(identity_))
    devices_.push_back({std::move(name), index++, {ledger_}, {ledger_}, state_.get()});
  for (int index = 0; Accelerator * gpu : identity_.gpus) {
    devices_.push_back({fmt::format("{}/device:GPU:{}", identity_.task, index++),
                        static_cast<int>(devices_.size()),
                        {gpu_ledger_, gpu},
                        {ledger_}});
  }
}

std::shared_ptr<Context> Worker::Accept(ReplyWriter& replies) {
  return std::make_shared<Context>(*this, replies);
}

Status Worker::Enrol(const Opening& opening, const std::shared_ptr<Context>& context) {
  if (stopped_) return Stopping();
  if (const auto old = contexts_.find(opening.context); old != contexts_.end()) {
    if (opening.view < old->second->view()) {
      return Invalid("the context exists with view {}, which is newer than {}", old->second->view(),
                     opening.view);
    }
    old->second->End({Code::kFailedPrecondition, "the context was replaced"});
  }
  contexts_[opening.context] = context;
  return {};
}

void Worker::Strike(std::uint64_t id, const Context& context) {
  const auto known = contexts_.find(id);
  if (known == contexts_.end() || known->second.get() != &context) return;
  contexts_.erase(known);
  // Behind whatever that client still has running there.
  if (!stopped_ && context.uses_shared_state())
    compute_.Run(0, compute_.Ticket(), [this, id] { state_->ForgetClient(id); }, [] {});
}

Welcome Worker::Greeting() const {
  return {identity_.task,
          identity_.host,
          identity_.pid,
          identity_.devices,
          peer_pool_.endpoint(),
          registry_->Added(),
          static_cast<int>(identity_.gpus.size()),
          identity_.no_gpus};
}

std::size_t Worker::Leeway() const {
  const std::size_t limit = ledger_->limit();
  return std::min((limit - std::min(limit, ledger_->pinned())) / 4,
                  std::max(kWindowBytes, limit / 16));
}

bool Worker::Crowded() const {
  const std::size_t leeway = Leeway();
  return ledger_->bytes() > ledger_->pinned() + leeway ||
         gpu_ledger_->bytes() > gpu_ledger_->pinned() + leeway;
}

std::size_t Worker::Window() const {
  return std::clamp<std::size_t>(Leeway() / std::max<std::size_t>(contexts_.size(), 1), 1,
                                 kWindowBytes);
}

Result<std::uint64_t> Worker::KeepAlive(std::uint64_t context) {
  const auto known = contexts_.find(context);
  if (known == contexts_.end()) {
    return Status(Code::kFailedPrecondition, "the context expired, or the worker restarted");
  }
  known->second->Renew();
  return known->second->view();
}

WorkerStats Worker::Stats() const {
  WorkerStats stats = {.task = identity_.task,
                       .host = identity_.host,
                       .pid = identity_.pid,
                       .live_bytes = ledger_->bytes() + gpu_ledger_->bytes(),
                       .contexts = contexts_.size(),
                       .messages_sent = peer_pool_.bundles_sent(),
                       .memory_limit = ledger_->limit(),
                       .shared = state_->Stats()};
  for (const auto& [id, context] : contexts_) context->Count(stats);
  return stats;
}

void Worker::Stop() {
  stopped_ = true;
  while (!contexts_.empty()) contexts_.begin()->second->End(Stopping());
}

}  // namespace plait::eager
