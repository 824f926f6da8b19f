#include "dataflow/collective.h"

#include <algorithm>

#include "collective/calls.h"
#include "collective/engine/executor.h"
#include "collective/validation.h"
#include "graph/collectives.h"

namespace plait::dataflow {
namespace {

using rendezvous::Circuit;

class CollectiveMember final : public Circuit::Member, ControlPlane {
 public:
  CollectiveMember(const CollectiveSetting& setting, const Participation& participation,
                   Circuit& circuit, std::function<void(Result<Value>)> done)
      : done_(std::move(done)),
        setting_(setting),
        participation_(participation),
        circuit_(circuit),
        options_(graph::OptionsOf(participation.call)),
        executor_(*this, setting.scheduler, participation.roster, participation.rank, {}),
        group_(executor_.AddWorld("devices", Duration::max())) {}

  ~CollectiveMember() override {
    if (operation_ != nullptr) executor_.Recycle(operation_);
  }

  Status Start(Value input) {
    Call call = {.kind = Collective::kSkipped, .options = &options_};
    if (input) {
      PLAIT_TRY(call, Prepare(std::move(input)));
      // The executor's own refusal would quote the key, which is no text.
      PLAIT_RETURN_IF_ERROR(Validate(call, group_->rank, group_->size()));
    } else {
      options_ = {};
    }
    options_.key = setting_.name.Encode();
    options_.standing = true;
    if (call.accelerator() != nullptr) {
      // It keeps the circuit, which the step lets go of when it is aborted.
      kept_circuit_ = circuit_.shared_from_this();
      executor_.SetBell([post = setting_.compute.Poster(), self = std::weak_ptr(self_)] {
        post([self] {
          if (const auto member = self.lock()) (*member)->OnBell();
        });
      });
    }
    PLAIT_TRY(operation_, executor_.Submit(*group_, call, nullptr));
    return {};
  }

  bool Poll(bool& moved) override {
    moved |= executor_.Poll();
    for (const int peer : std::exchange(wanted_, {})) Open(peer);
    moved |= !opened_.empty();
    for (LinkEvent& event : std::exchange(opened_, {})) {
      event.link.ok() ? executor_.Handle(std::move(event)) : Abort(event.link.status());
    }
    return operation_->phase() == Operation::Phase::kDone;
  }

  void Abort(const Status& cause) override {
    if (failure_.ok()) failure_ = cause;
    executor_.Cancel(*operation_, "gave up");
  }

  void Report() override {
    const Status status = failure_.ok() ? operation_->cause() : failure_;
    Value output = operation_->skipped() ? Value() : std::move(output_);
    input_ = output_ = {};
    // The ranks of a status would be taken for those of a group.
    done_(status.ok() ? Result<Value>(std::move(output))
                      : Status(status.code(), std::string(status.message()), {}, status.derived()));
  }

 private:
  Result<Call> Prepare(Value input) {
    const CollectiveCall& about = participation_.call;
    const int size = group_->size();
    PLAIT_TRY(const Spec result, graph::ResultOf(about, kernels::SpecOf(input), size));
    const bool in_place = about.collective == CollectiveOp::kAllReduce && input.unique();
    input_ = output_ = std::move(input);
    if (!in_place) {
      const kernels::Device& device = setting_.device;
      const Memory& memory = input_->accelerator() != nullptr ? device.memory : device.host;
      PLAIT_TRY(output_, memory.Allocate(result.dtype, *result.shape));
    }
    input_parts_ = *input_;
    output_parts_ = *output_;
    const Calls calls = {group_->rank, size, options_};
    Call call =
        about.collective == CollectiveOp::kAllReduce ? calls.AllReduce(*input_, *output_, about.op)
        : about.collective == CollectiveOp::kAllGather ? calls.AllGather(*input_, output_parts_)
        : about.collective == CollectiveOp::kReduceScatter
            ? calls.ReduceScatter(input_parts_, *output_, about.op)
            : calls.AllToAll(input_parts_, output_parts_);
    call.same_shapes = true;
    return call;
  }

  void RequestLink(int peer) override { wanted_.push_back(peer); }

  void Open(int peer) {
    const std::uint64_t worker = participation_.peers[peer];
    if (worker == participation_.peers[participation_.rank])
      return opened_.push_back({peer, circuit_.LinkWithin(participation_.rank, peer)});
    const Result<rendezvous::Channel*> channel = setting_.peers.channel_to(worker);
    if (!channel.ok()) return opened_.push_back({peer, channel.status()});
    (*channel)->WithLink([self = std::weak_ptr(self_), peer](Result<std::shared_ptr<Link>> link) {
      if (const auto member = self.lock()) (*member)->OnLink(peer, std::move(link));
    });
  }

  void OnLink(int peer, Result<std::shared_ptr<Link>> link) {
    circuit_.Wake();
    if (!link.ok()) return opened_.push_back({peer, link.status()});
    const auto on_send = [this](bool taken) {
      ++setting_.messages;
      if (!taken) setting_.peers.wake();
    };
    opened_.push_back(
        {peer, circuit_.LinkThrough(*std::move(link), participation_.rank, peer, on_send)});
  }

  void OnBell() {
    executor_.OnBell();
    circuit_.Wake();
  }

  const std::function<void(Result<Value>)> done_;
  const CollectiveSetting setting_;
  const Participation& participation_;
  Circuit& circuit_;
  std::shared_ptr<Circuit> kept_circuit_;
  // For callbacks that may come after the end.
  const std::shared_ptr<CollectiveMember*> self_ = std::make_shared<CollectiveMember*>(this);
  CallOptions options_;
  Value input_;
  Value output_;
  Parts input_parts_;
  Parts output_parts_;
  Executor executor_;
  const std::shared_ptr<GroupState> group_;
  Operation* operation_ = nullptr;
  std::vector<int> wanted_;
  std::vector<LinkEvent> opened_;
  Status failure_;
};

}  // namespace

Result<std::shared_ptr<const Participation>> Participation::Of(const graph::Node& node) {
  auto participation = std::make_shared<Participation>();
  PLAIT_TRY(participation->call, graph::CallOf(node));
  PLAIT_TRY(const std::int64_t rank, node.attributes.Get<std::int64_t>("rank"));
  PLAIT_TRY(const Ints peers, node.attributes.Get<Ints>("peers"));
  PLAIT_TRY(const Ints hosts, node.attributes.Get<Ints>("hosts"));
  if (node.inputs.size() != 1 || node.outputs != 1 || peers.size() > graph::kMostMembers ||
      hosts.size() != peers.size() || rank < 0 || rank >= std::ssize(peers)) {
    return Invalid("it is not one member of a collective of at most {}", graph::kMostMembers);
  }
  participation->rank = static_cast<int>(rank);
  participation->peers.assign(peers.begin(), peers.end());
  participation->members_here = static_cast<int>(std::ranges::count(peers, peers[rank]));
  const auto roster = std::make_shared<Roster>();
  for (std::size_t member = 0; member < peers.size(); ++member) {
    const auto task = std::ranges::find(peers, peers[member]) - peers.begin();
    roster->members.push_back({.host = static_cast<int>(hosts[member]),
                               .task = static_cast<int>(task),
                               .global_rank = static_cast<int>(member)});
  }
  participation->roster = roster;
  return std::shared_ptr<const Participation>(std::move(participation));
}

Status StartCollective(const CollectiveSetting& setting, const Participation& participation,
                       Circuit& circuit, Value input, std::function<void(Result<Value>)> done) {
  auto member =
      std::make_unique<CollectiveMember>(setting, participation, circuit, std::move(done));
  PLAIT_RETURN_IF_ERROR(member->Start(std::move(input)));
  circuit.Join(setting.scheduler, participation.members_here, std::move(member));
  return {};
}

}  // namespace plait::dataflow
