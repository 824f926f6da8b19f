#include "collective/engine/fast_path.h"

#include <algorithm>

#include "collective/engine/staging.h"
#include "collective/validation.h"

namespace plait {

bool FastPath::Fits(const GroupState& group, const Call& call) {
  const CallOptions& options = *call.options;
  if (group.fast_path_bytes == 0 || !group.ordered.failure.ok() || group.ordered.submitted == 0 ||
      !options.key.empty() || options.algorithm != Algorithm::kAuto || Subdivided(options) ||
      options.cancellation) {
    return false;
  }
  if (call.kind != Collective::kBarrier) {
    const Tensor* x = call.output.tensors.data();
    if (call.kind != Collective::kAllReduce || !call.in_place() || !NeedsNoStaging(*x) ||
        x->accelerator() != nullptr || x->bytes() > group.fast_path_bytes ||
        (call.op == ReduceOp::kMean && IsInteger(x->dtype()))) {
      return false;
    }
  }
  return Validate(call, group.rank, group.size()).ok();
}

std::size_t FastPath::Send(PeerTable& peers) const {
  const Outgoing outgoing = {.header = {.group = group_.id,
                                        .payload_bytes = static_cast<std::uint32_t>(bytes()),
                                        .type = kSignatureMessage,
                                        .cpu = CurrentCpu(),
                                        .words = signature_.words()},
                             .payload = data(),
                             .now_or_never = true,
                             .content = peers.NewContent()};
  std::size_t sent = 0;
  for (const int rank : group_.pattern.peers) {
    Link* link = peers.link(group_.members[rank]);
    if (link == nullptr || !link->Send(outgoing)) break;
    ++sent;
  }
  return sent;
}

bool FastPath::Arrived() {
  for (const auto& early = group_.ordered.early; seen_ < early.size(); ++seen_) {
    const auto [rank, message] = early[seen_];
    if (messages_[rank] != nullptr) continue;
    messages_[rank] = message;
    ++arrived_;
  }
  return arrived_ == group_.size();
}

bool FastPath::AwaitsOnlyOtherCpus(PeerTable& peers) const {
  return std::ranges::all_of(group_.pattern.peers, [&, own = CurrentCpu()](int rank) {
    return messages_[rank] != nullptr || peers.cpus()[group_.members[rank]] != own;
  });
}

bool FastPath::Finish() {
  std::array<const std::byte*, Topology::kMostAllPairs> operands = {};
  for (const int rank : group_.pattern.peers) {
    const Header& header = messages_[rank]->header;
    if (header.type != kSignatureMessage || header.payload_bytes != bytes() ||
        std::bit_cast<Signature>(header.words) != signature_) {
      return false;
    }
    operands[rank] = messages_[rank]->payload;
  }
  if (bytes() > 0) {
    operands[group_.rank] = data();
    Reduce({signature_.dtype, call_.op, call_.op == ReduceOp::kMean ? group_.size() : 1},
           std::span(operands).first(group_.size()), data(), signature_.count);
  }
  Stream& stream = group_.ordered;
  stream.early.RemoveIf([&](const auto& early) { return messages_[early.first] == early.second; });
  for (const int rank : group_.pattern.peers) Release(messages_[rank]);
  ++stream.submitted;
  ++stream.ended;
  stream.last_ended = call_.kind;
  return true;
}

}  // namespace plait
