#include "plait/group.h"

#include <unistd.h>

#include "collective/member.h"

namespace plait {
namespace {

[[gnu::cold]] Status Inherited(const GroupState& group) {
  return {
      Code::kFailedPrecondition,
      fmt::format("group \"{}\" was inherited through fork by process {}, and only works in the "
                  "process that made it",
                  group.name, getpid())};
}

Status Run(const Group::Impl& group, const Call& call) {
  if (group.member->inherited()) return Inherited(group.state);
  return group.member->driver().Run(group.state, call);
}

Future<> Start(const Group::Impl& group, const Call& call) {
  if (group.member->inherited()) return Future<>::Ready(Inherited(group.state));
  return group.member->driver().Start(group.state, call);
}

Call AllReduceCall(const Tensor& input, const Tensor& output, ReduceOp op,
                   const CallOptions& options) {
  return {Collective::kAllReduce, &input, &output, op, 0, &options};
}

Call BroadcastCall(int rank, const Tensor& tensor, int root, const CallOptions& options) {
  Call call = {.kind = Collective::kBroadcast, .root = root, .options = &options};
  (rank == root ? call.input : call.output) = &tensor;
  return call;
}

Call AllGatherCall(const Tensor& input, const Tensor& output, const CallOptions& options) {
  return {.kind = Collective::kAllGather, .input = &input, .output = &output, .options = &options};
}

}  // namespace

int Group::rank() const { return impl_->state.rank; }

int Group::size() const { return impl_->state.size(); }

const std::string& Group::name() const { return impl_->state.name; }

Status Group::AllReduce(const Tensor& tensor, ReduceOp op, const CallOptions& options) const {
  return Run(*impl_, AllReduceCall(tensor, tensor, op, options));
}

Status Group::AllReduce(const Tensor& input, const Tensor& output, ReduceOp op,
                        const CallOptions& options) const {
  return Run(*impl_, AllReduceCall(input, output, op, options));
}

Future<> Group::AllReduceAsync(const Tensor& tensor, ReduceOp op,
                               const CallOptions& options) const {
  return Start(*impl_, AllReduceCall(tensor, tensor, op, options));
}

Future<> Group::AllReduceAsync(const Tensor& input, const Tensor& output, ReduceOp op,
                               const CallOptions& options) const {
  return Start(*impl_, AllReduceCall(input, output, op, options));
}

Status Group::Broadcast(const Tensor& tensor, int root, const CallOptions& options) const {
  return Run(*impl_, BroadcastCall(rank(), tensor, root, options));
}

Future<> Group::BroadcastAsync(const Tensor& tensor, int root, const CallOptions& options) const {
  return Start(*impl_, BroadcastCall(rank(), tensor, root, options));
}

Status Group::AllGather(const Tensor& input, const Tensor& output,
                        const CallOptions& options) const {
  return Run(*impl_, AllGatherCall(input, output, options));
}

Future<> Group::AllGatherAsync(const Tensor& input, const Tensor& output,
                               const CallOptions& options) const {
  return Start(*impl_, AllGatherCall(input, output, options));
}

Status Group::Barrier(const CallOptions& options) const {
  return Run(*impl_, {.kind = Collective::kBarrier, .options = &options});
}

Future<> Group::BarrierAsync(const CallOptions& options) const {
  return Start(*impl_, {.kind = Collective::kBarrier, .options = &options});
}

Status Group::Refuse(std::string_view call, const Status& cause, std::string_view key) const {
  if (impl_->member->inherited()) return Inherited(impl_->state);
  return impl_->member->driver().Refuse(
      impl_->state, call, cause.ok() ? Status(Code::kInvalidArgument, "refused") : cause, key);
}

void Group::Abort(std::string_view reason) const {
  if (!impl_->member->inherited()) impl_->member->driver().Abort(impl_->state, reason);
}

void Group::Close(std::string_view reason) const { impl_->member->Close(reason); }

}  // namespace plait
