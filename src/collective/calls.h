// The Call for each method of Group, on one rank of a group.
#pragma once

#include "collective/call.h"

namespace plait {

struct Calls {
  Call Barrier() const { return {.kind = Collective::kBarrier, .options = &options}; }

  Call AllReduce(const Tensor& input, const Tensor& output, ReduceOp op) const {
    return {Collective::kAllReduce, Side::Of(input), Side::Of(output), op, 0, 0, &options};
  }

  // The all-reduce in which Group::Grow asks whether anybody waits.
  Call Poll(const Tensor& tensor) const {
    Call call = AllReduce(tensor, tensor, ReduceOp::kMax);
    call.root = kPollRoot;
    return call;
  }

  Call Reduce(const Tensor& tensor, int root, ReduceOp op) const {
    return {Collective::kReduce,
            Side::Of(tensor),
            AtRoot(root, Side::Of(tensor)),
            op,
            root,
            0,
            &options};
  }

  Call ReduceScatter(const Parts& input, const Tensor& output, ReduceOp op) const {
    return {
        Collective::kReduceScatter, Side::Of(input, size), Side::Of(output), op, 0, 0, &options};
  }

  Call Broadcast(const Tensor& tensor, int root) const {
    const Side side = Side::Of(tensor);
    return Move(Collective::kBroadcast, AtRoot(root, side), rank == root ? Side() : side, root);
  }

  Call AllGather(const Tensor& input, const Parts& output) const {
    return Move(Collective::kAllGather, Side::Of(input), Side::Of(output, size), 0);
  }

  Call Gather(const Tensor& input, const Parts& output, int root) const {
    return Move(Collective::kGather, Side::Of(input), AtRoot(root, Side::Of(output, size)), root);
  }

  Call Scatter(const Parts& input, const Tensor& output, int root) const {
    return Move(Collective::kScatter, AtRoot(root, Side::Of(input, size)), Side::Of(output), root);
  }

  Call AllToAll(const Parts& input, const Parts& output) const {
    return Move(Collective::kAllToAll, Side::Of(input, size), Side::Of(output, size), 0);
  }

  Call Send(const Tensor& tensor, int to, int tag) const {
    return Move(Collective::kSend, Side::Of(tensor), {}, to, tag);
  }

  Call Recv(const Tensor& tensor, int source, int tag) const {
    return Move(Collective::kRecv, {}, Side::Of(tensor), source, tag);
  }

  Side AtRoot(int root, const Side& side) const { return rank == root ? side : Side(); }
  Call Move(Collective kind, const Side& input, const Side& output, int root, int tag = 0) const {
    return {kind, input, output, ReduceOp::kSum, root, tag, &options};
  }

  int rank;
  int size;
  const CallOptions& options;
};

}  // namespace plait
