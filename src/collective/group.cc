#include "plait/group.h"

#include <unistd.h>

#include <numeric>

#include "base/try.h"
#include "collective/calls.h"
#include "collective/epoch.h"
#include "collective/member.h"
#include "collective/subgroup.h"

namespace plait {
namespace {

[[gnu::cold]] Status Inherited(const GroupState& group) {
  return {
      Code::kFailedPrecondition,
      fmt::format("group \"{}\" was inherited through fork by process {}, and only works in the "
                  "process that made it",
                  group.name, getpid())};
}

Status Run(const Member& member, const Call& call, int* source = nullptr) {
  if (member.runtime().inherited()) return Inherited(member.group());
  return member.engine().Run(member.group(), call, source);
}

template <typename T = void>
Future<T> Start(const Member& member, const Call& call) {
  if (member.runtime().inherited()) return Future<T>::Ready(Inherited(member.group()));
  return member.Start<T>(call);
}

Calls On(const Member& member, const CallOptions& options) {
  return {member.group().rank, member.group().size(), options};
}

}  // namespace

int Group::rank() const { return impl_->group().rank; }

int Group::size() const { return impl_->group().size(); }

const std::string& Group::name() const { return impl_->group().name; }

std::vector<int> Group::global_ranks() const {
  std::vector<int> ranks(size());
  for (int rank = 0; rank < size(); ++rank) ranks[rank] = impl_->group().GlobalRankOf(rank);
  return ranks;
}

std::string Group::host() const {
  const Roster& roster = *impl_->runtime().bootstrap().roster;
  const std::string own = TcpHostOf(roster.members[impl_->group().members[rank()]]);
  return own.empty() ? "127.0.0.1" : own;
}

Status Group::failure() const {
  if (impl_->runtime().inherited()) return Inherited(impl_->group());
  return impl_->engine().FailureOf(impl_->group());
}

Status Group::AllReduce(const Tensor& tensor, ReduceOp op, const CallOptions& options) const {
  return Run(*impl_, On(*impl_, options).AllReduce(tensor, tensor, op));
}

Future<> Group::AllReduceAsync(const Tensor& tensor, ReduceOp op,
                               const CallOptions& options) const {
  return Start(*impl_, On(*impl_, options).AllReduce(tensor, tensor, op));
}

Status Group::AllReduce(const Tensor& input, const Tensor& output, ReduceOp op,
                        const CallOptions& options) const {
  return Run(*impl_, On(*impl_, options).AllReduce(input, output, op));
}

Future<> Group::AllReduceAsync(const Tensor& input, const Tensor& output, ReduceOp op,
                               const CallOptions& options) const {
  return Start(*impl_, On(*impl_, options).AllReduce(input, output, op));
}

Status Group::Broadcast(const Tensor& tensor, int root, const CallOptions& options) const {
  return Run(*impl_, On(*impl_, options).Broadcast(tensor, root));
}

Future<> Group::BroadcastAsync(const Tensor& tensor, int root, const CallOptions& options) const {
  return Start(*impl_, On(*impl_, options).Broadcast(tensor, root));
}

Status Group::Reduce(const Tensor& tensor, int root, ReduceOp op,
                     const CallOptions& options) const {
  return Run(*impl_, On(*impl_, options).Reduce(tensor, root, op));
}

Future<> Group::ReduceAsync(const Tensor& tensor, int root, ReduceOp op,
                            const CallOptions& options) const {
  return Start(*impl_, On(*impl_, options).Reduce(tensor, root, op));
}

Status Group::ReduceScatter(const Parts& input, const Tensor& output, ReduceOp op,
                            const CallOptions& options) const {
  return Run(*impl_, On(*impl_, options).ReduceScatter(input, output, op));
}

Future<> Group::ReduceScatterAsync(const Parts& input, const Tensor& output, ReduceOp op,
                                   const CallOptions& options) const {
  return Start(*impl_, On(*impl_, options).ReduceScatter(input, output, op));
}

Status Group::AllGather(const Tensor& input, const Parts& output,
                        const CallOptions& options) const {
  return Run(*impl_, On(*impl_, options).AllGather(input, output));
}

Future<> Group::AllGatherAsync(const Tensor& input, const Parts& output,
                               const CallOptions& options) const {
  return Start(*impl_, On(*impl_, options).AllGather(input, output));
}

Status Group::Gather(const Tensor& input, const Parts& output, int root,
                     const CallOptions& options) const {
  return Run(*impl_, On(*impl_, options).Gather(input, output, root));
}

Future<> Group::GatherAsync(const Tensor& input, const Parts& output, int root,
                            const CallOptions& options) const {
  return Start(*impl_, On(*impl_, options).Gather(input, output, root));
}

Status Group::Scatter(const Parts& input, const Tensor& output, int root,
                      const CallOptions& options) const {
  return Run(*impl_, On(*impl_, options).Scatter(input, output, root));
}

Future<> Group::ScatterAsync(const Parts& input, const Tensor& output, int root,
                             const CallOptions& options) const {
  return Start(*impl_, On(*impl_, options).Scatter(input, output, root));
}

Status Group::AllToAll(const Parts& input, const Parts& output, const CallOptions& options) const {
  return Run(*impl_, On(*impl_, options).AllToAll(input, output));
}

Future<> Group::AllToAllAsync(const Parts& input, const Parts& output,
                              const CallOptions& options) const {
  return Start(*impl_, On(*impl_, options).AllToAll(input, output));
}

Status Group::Barrier(const CallOptions& options) const {
  return Run(*impl_, On(*impl_, options).Barrier());
}

Future<> Group::BarrierAsync(const CallOptions& options) const {
  return Start(*impl_, On(*impl_, options).Barrier());
}

Status Group::Send(const Tensor& tensor, int to, int tag, const CallOptions& options) const {
  return Run(*impl_, On(*impl_, options).Send(tensor, to, tag));
}

Future<> Group::SendAsync(const Tensor& tensor, int to, int tag, const CallOptions& options) const {
  return Start(*impl_, On(*impl_, options).Send(tensor, to, tag));
}

Result<int> Group::Recv(const Tensor& tensor, int source, int tag,
                        const CallOptions& options) const {
  PLAIT_RETURN_IF_ERROR(Run(*impl_, On(*impl_, options).Recv(tensor, source, tag), &source));
  return source;
}

Future<int> Group::RecvAsync(const Tensor& tensor, int source, int tag,
                             const CallOptions& options) const {
  return Start<int>(*impl_, On(*impl_, options).Recv(tensor, source, tag));
}

Result<std::optional<Group>> Group::Split(int color, int order) const {
  return SplitGroup(*this, *impl_, color, order);
}

Result<Group> Group::Subgroup(const std::vector<int>& ranks, const SubgroupOptions& options) const {
  if (impl_->runtime().inherited()) return Inherited(impl_->group());
  return MakeSubgroup(*impl_, ranks, options);
}

Result<Group> Group::Shrink(const CallOptions& options) const {
  if (impl_->runtime().inherited()) return Inherited(impl_->group());
  PLAIT_TRY(std::shared_ptr<Impl> heir, ShrinkMember(*impl_, options));
  return Group(std::move(heir));
}

Result<Group> Group::Grow(const CallOptions& options) const {
  if (impl_->runtime().inherited()) return Inherited(impl_->group());
  PLAIT_TRY(std::shared_ptr<Impl> heir, GrowMember(*impl_, options));
  return heir ? Group(std::move(heir)) : *this;
}

std::vector<int> Group::newcomers() const {
  std::vector<int> ranks(impl_->newcomers().load(std::memory_order_relaxed));
  std::iota(ranks.begin(), ranks.end(), size() - static_cast<int>(ranks.size()));
  return ranks;
}

Result<std::string> Group::address() const {
  if (impl_->runtime().inherited()) return Inherited(impl_->group());
  PLAIT_TRY(const std::shared_ptr<JoinListener> listener, impl_->OpenListener(false));
  PLAIT_TRY(const std::string address, listener->address());
  return address.starts_with("tcp:") ? address.substr(4) : address;
}

Status Group::Refuse(std::string_view call, const Status& cause, std::string_view key) const {
  if (impl_->runtime().inherited()) return Inherited(impl_->group());
  return impl_->engine().Refuse(
      impl_->group(), call, cause.ok() ? Status(Code::kInvalidArgument, "refused") : cause, key);
}

void Group::Abort(std::string_view reason) const {
  if (!impl_->runtime().inherited()) impl_->Abort(reason);
}

void Group::Close(std::string_view reason, bool finish_sends) const {
  impl_->Close(reason, finish_sends);
}

void Group::CloseAheadOfCallbacks(std::string_view reason, bool finish_sends) const {
  impl_->Close(reason, finish_sends, false);
}

}  // namespace plait
