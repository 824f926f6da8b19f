// Collectives among a fixed set of ranks.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/call_options.h"
#include "plait/dtype.h"
#include "plait/future.h"
#include "plait/parts.h"
#include "plait/tensor.h"

namespace plait {

// For Recv: whichever rank sends first.
inline constexpr int kAnySource = -1;

struct SubgroupOptions {
  std::string name;  // For messages.
  // The deadline of making the group, and the default one of its calls. By default the parent's.
  std::optional<Duration> timeout;
};

// One rank's handle on a group. Copies name the same group, and the last one closes it. Every
// method is thread-safe, though calls without a key need the same order on every rank.
//
// Each collective has a form that blocks, and runs on the caller's thread, and one that returns a
// future. The second keeps its tensors' owners alive; memory without an owner must stay valid, and
// any memory untouched, until the future is ready.
//
// Every call is compared across ranks before it can succeed anywhere. A failure aborts the call on
// every rank, each of which gets the cause; after it the output is unspecified, and nothing writes
// to it any more. The failure of a call without a key ends the group, and that of a keyed call
// ends its key. A call that is invalid on every rank ends nothing.
class Group {
 public:
  // This member's number, from 0 up to size().
  int rank() const;
  int size() const;
  const std::string& name() const;
  // By rank: what each was in the group that the job began with. Newcomers count on from there.
  std::vector<int> global_ranks() const;
  // The numeric address at which the other ranks reach this one. Loopback if they share a host.
  std::string host() const;
  // Whether both name one rank's handle on one group.
  bool operator==(const Group& other) const { return impl_ == other.impl_; }
  // Why a collective would fail now, if the group has ended or a rank is known to have gone.
  Status failure() const;

  // Reduces element by element. All ranks get the same bits, and the same on every run.
  Status AllReduce(const Tensor& tensor, ReduceOp op = ReduceOp::kSum,
                   const CallOptions& options = {}) const;
  Status AllReduce(const Tensor& input, const Tensor& output, ReduceOp op = ReduceOp::kSum,
                   const CallOptions& options = {}) const;
  Future<> AllReduceAsync(const Tensor& tensor, ReduceOp op = ReduceOp::kSum,
                          const CallOptions& options = {}) const;
  Future<> AllReduceAsync(const Tensor& input, const Tensor& output, ReduceOp op = ReduceOp::kSum,
                          const CallOptions& options = {}) const;

  // Overwrites `tensor` with that of `root`, where it is only read.
  Status Broadcast(const Tensor& tensor, int root, const CallOptions& options = {}) const;
  Future<> BroadcastAsync(const Tensor& tensor, int root, const CallOptions& options = {}) const;

  // Reduces into the tensor of `root`. Elsewhere it is only read.
  Status Reduce(const Tensor& tensor, int root, ReduceOp op = ReduceOp::kSum,
                const CallOptions& options = {}) const;
  Future<> ReduceAsync(const Tensor& tensor, int root, ReduceOp op = ReduceOp::kSum,
                       const CallOptions& options = {}) const;

  // Reduces part r of every input into the output of rank r. All ranks must cut alike.
  Status ReduceScatter(const Parts& input, const Tensor& output, ReduceOp op = ReduceOp::kSum,
                       const CallOptions& options = {}) const;
  Future<> ReduceScatterAsync(const Parts& input, const Tensor& output,
                              ReduceOp op = ReduceOp::kSum, const CallOptions& options = {}) const;

  // Copies the input of rank r to part r of every output, where it may already lie. All ranks must
  // cut alike.
  Status AllGather(const Tensor& input, const Parts& output, const CallOptions& options = {}) const;
  Future<> AllGatherAsync(const Tensor& input, const Parts& output,
                          const CallOptions& options = {}) const;

  // The same for the output of `root` alone; that of other ranks is ignored.
  Status Gather(const Tensor& input, const Parts& output, int root,
                const CallOptions& options = {}) const;
  Future<> GatherAsync(const Tensor& input, const Parts& output, int root,
                       const CallOptions& options = {}) const;

  // Copies part r of the input of `root` to rank r; the input of other ranks is ignored.
  Status Scatter(const Parts& input, const Tensor& output, int root,
                 const CallOptions& options = {}) const;
  Future<> ScatterAsync(const Parts& input, const Tensor& output, int root,
                        const CallOptions& options = {}) const;

  // Copies part b of the input of rank a to part a of the output of rank b.
  Status AllToAll(const Parts& input, const Parts& output, const CallOptions& options = {}) const;
  Future<> AllToAllAsync(const Parts& input, const Parts& output,
                         const CallOptions& options = {}) const;

  // Sends between two ranks with one tag arrive in order. One of up to 64 KiB ends once it is
  // buffered, up to 64 MiB in all; any other waits for its receive. The receiver reports a
  // mismatch, which ends the group. If a rank has gone, only the transfers with that rank fail.
  Status Send(const Tensor& tensor, int to, int tag = 0, const CallOptions& options = {}) const;
  Future<> SendAsync(const Tensor& tensor, int to, int tag = 0,
                     const CallOptions& options = {}) const;
  // Gives the rank that sent. `source` may be kAnySource.
  Result<int> Recv(const Tensor& tensor, int source, int tag = 0,
                   const CallOptions& options = {}) const;
  Future<int> RecvAsync(const Tensor& tensor, int source, int tag = 0,
                        const CallOptions& options = {}) const;

  // A collective. Gives each rank the group of all that passed its `color`, ranked by `order` and
  // then as here; or nothing, if that is negative. The new group shares this one's links and
  // threads, but fails and closes by itself.
  Result<std::optional<Group>> Split(int color, int order = 0) const;
  // The same for ranks that know each other already: only they call it, and they are ranked as
  // listed. It works even if this group has failed. Calls with equal ranks and name match by order.
  Result<Group> Subgroup(const std::vector<int>& ranks, const SubgroupOptions& options = {}) const;

  // Ends once every rank has called it.
  Status Barrier(const CallOptions& options = {}) const;
  Future<> BarrierAsync(const CallOptions& options = {}) const;

  // Ends and closes this group, and gives a new one of the ranks that remain, in their old order.
  // All of them must call it, and all that succeed get the same members. It needs no store, but
  // more than half of the ranks not known to have exited, or half with the lowest. If it fails,
  // this rank has left. Of the options it takes the timeout and the cancellation.
  Result<Group> Shrink(const CallOptions& options = {}) const;

  // A collective, for between steps. If nobody waits to join, it gives this
  // group. Otherwise it is Shrink, and the newcomers come after the old ranks. Of the options it
  // takes the timeout and the cancellation.
  Result<Group> Grow(const CallOptions& options = {}) const;
  // The ranks that the latest Grow admitted, which in a newcomer is the one that admitted it.
  std::vector<int> newcomers() const;
  // Where this rank lets newcomers wait, for Join. It stays the same for as long as the
  // rank is in the job. Other hosts can reach it only if the job has a token or TLS.
  Result<std::string> address() const;

  // For wrappers that find a call invalid before they can make it: takes that call's place, so that
  // ranks whose call was valid get `cause` instead of waiting. Returns the error for the caller.
  Status Refuse(std::string_view call, const Status& cause, std::string_view key = {}) const;

  // Ends the group on every rank. Calls that this rank has finished may still finish elsewhere.
  void Abort(std::string_view reason) const;

  // Without a `reason`, or with `finish_sends`, waits for sends in flight, at most for
  // PLAIT_PEER_TIMEOUT. Then it aborts the calls in flight, tells the other ranks that this one has
  // left and, if given, why, and waits for the calls' callbacks. Later calls fail. The last
  // group of a job to close frees all threads and descriptors. If another thread is closing the
  // group, this returns when that has finished.
  void Close(std::string_view reason = {}, bool finish_sends = false) const;
  // The same, but it leaves the waiting for callbacks to the job's last group.
  void CloseAheadOfCallbacks(std::string_view reason = {}, bool finish_sends = false) const;

  struct Impl;
  explicit Group(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace plait
