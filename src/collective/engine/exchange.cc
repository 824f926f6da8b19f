#include "collective/engine/exchange.h"

#include <algorithm>

namespace plait {
namespace {

// Header::flags, which each rank passes on from all that it has heard.
constexpr std::uint8_t kDisagreement = 1;
constexpr std::uint8_t kAllMapped = 2;
constexpr std::uint8_t kAnyOnDevice = 4;

}  // namespace

ExchangePattern::ExchangePattern(std::vector<Step> made) : steps(std::move(made)) {
  for (const Step& step : steps)
    peers.insert(peers.end(), step.targets.begin(), step.targets.end());
}

void Exchange::Start(const ExchangePattern& pattern, const Signature& signature, const Plan& plan,
                     const Buffers& buffers, std::size_t already_sent) {
  pattern_ = &pattern;
  plan_ = &plan;
  buffers_ = buffers;
  signature_ = signature;
  pairwise_ = Pairwise(signature.kind);
  step_ = 0;
  reached_ = false;
  agreed_ = true;
  all_mapped_ = buffers.mapped;
  any_on_device_ = buffers.on_device;
  received_ = unsent_ = 0;
  issued_ = (1U << already_sent) - 1;
  if (inlined() && plan.inlining == Inlining::kDoubling) LoadAccumulator();
}

bool Exchange::Accept(int rank, Message* message) {
  const std::size_t slot = pattern_->SlotOf(rank);
  if (message->header.type != kSignatureMessage || slot == pattern_->peers.size() ||
      (received_ & (1U << slot)) != 0) {
    return false;
  }
  received_ |= 1U << slot;
  messages_[slot] = message;
  return true;
}

bool Exchange::Advance(Port& port) {
  if (!reached_) {
    reached_ = true;
    for (const int rank : pattern_->peers) reached_ &= port.Reach(rank);
    if (!reached_) return false;
  }
  // A step may overwrite what the one before it sends.
  for (; unsent_ == 0 && step_ < pattern_->steps.size(); ++step_) {
    const Step& step = pattern_->steps[step_];
    if (!Check(step)) return false;
    if (pairwise_) AddBalances(step);
    if (inlined() && plan_->inlining == Inlining::kDoubling && !step.sources.empty())
      MergeAccumulator(step);
    if (!error_.ok()) return true;
    Send(step, port);
  }
  if (unsent_ != 0) return false;
  if (pairwise_ && signature_.count != 0) agreed_ = false;
  if (inlined() && plan_->inlining == Inlining::kDirect) StoreInlineLanes();
  if (inlined() && plan_->inlining == Inlining::kDoubling) StoreAccumulator();
  return true;
}

// Returns whether all of the step's signatures are there.
bool Exchange::Check(const Step& step) {
  for (const int rank : step.sources) {
    if (rank < 0) continue;
    const Message* message = messages_[pattern_->SlotOf(rank)];
    if (message == nullptr) return false;
    const Header& header = message->header;
    agreed_ &= std::bit_cast<Signature>(header.words).Common() == signature_.Common();
    agreed_ &= (header.flags & kDisagreement) == 0;
    all_mapped_ &= (header.flags & kAllMapped) != 0;
    any_on_device_ |= (header.flags & kAnyOnDevice) != 0;
  }
  return true;
}

// The balances are summed by the same steps as an all-reduce.
void Exchange::AddBalances(const Step& step) {
  if (step.sources.empty()) return;
  std::uint64_t sum = 0;
  for (const int rank : step.sources) {
    sum += rank < 0 ? signature_.count : messages_[pattern_->SlotOf(rank)]->header.words[0];
  }
  signature_.count = sum;
}

void Exchange::Send(const Step& step, Port& port) {
  const auto flags =
      static_cast<std::uint8_t>((agreed_ ? 0 : kDisagreement) | (all_mapped_ ? kAllMapped : 0) |
                                (any_on_device_ ? kAnyOnDevice : 0));
  const std::uint64_t content =
      step.targets.size() > 1 && SendsOnePayload(signature_.kind) ? port.peers->NewContent() : 0;
  for (const int rank : step.targets) {
    const std::span<const std::byte> payload = PayloadTo(rank);
    const auto slot = static_cast<std::uint32_t>(pattern_->SlotOf(rank));
    if ((issued_ & (1U << slot)) != 0) continue;
    Outgoing outgoing = {.header = {.payload_bytes = static_cast<std::uint32_t>(payload.size()),
                                    .type = kSignatureMessage,
                                    .flags = flags,
                                    .words = signature_.words()},
                         .payload = payload.data(),
                         .cookie = slot,
                         .content = content};
    issued_ |= 1U << slot;
    if (!port.Send(rank, outgoing)) unsent_ |= 1U << slot;
  }
}

std::span<const std::byte> Exchange::PayloadTo(int rank) const {
  if (!inlined()) return {};
  if (plan_->inlining == Inlining::kDoubling) return {accumulator_.data(), accumulator_bytes_};
  const std::size_t element = SizeOf(buffers_.reduction.dtype);
  for (const Lane& lane : plan_->inline_lanes) {
    for (const int target : lane.steps[0].targets) {
      if (target == rank) return {buffers_.Input(lane), lane.count * element};
    }
  }
  return {};
}

const std::byte* Exchange::PayloadFrom(int rank, std::size_t bytes) {
  const Message& message = *messages_[pattern_->SlotOf(rank)];
  if (message.header.payload_bytes != bytes) error_ = ProtocolError(rank);
  return message.payload;
}

void Exchange::StoreInlineLanes() {
  const std::size_t element = SizeOf(buffers_.reduction.dtype);
  for (const Lane& lane : plan_->inline_lanes) {
    for (const Step& step : lane.steps) {
      if (step.sources.empty() || step.credit) continue;
      const std::byte* sources[Topology::kMostAllPairs];
      for (std::size_t i = 0; const int rank : step.sources) {
        sources[i++] =
            rank == kOwnInput ? buffers_.Input(lane) : PayloadFrom(rank, lane.count * element);
      }
      if (!error_.ok()) return;
      CombineSources(buffers_.reduction, step.final_op, {sources, step.sources.size()},
                     buffers_.Output(lane), lane.count);
    }
  }
}

// To a call that only moves data, each rank brings zeros where it has nothing.
Reduction Exchange::DoublingReduction() const {
  if (signature_.kind != Collective::kAllReduce) return {DType::kUInt8, ReduceOp::kBitOr};
  Reduction reduction = buffers_.reduction;
  if (plan_->widening) reduction.dtype = Widened(reduction.dtype);
  return reduction;
}

void Exchange::LoadAccumulator() {
  const DType dtype = buffers_.reduction.dtype;
  const std::size_t element = SizeOf(plan_->widening ? Widened(dtype) : dtype);
  accumulator_bytes_ = 0;
  for (const Lane& lane : plan_->inline_lanes) accumulator_bytes_ += lane.count * element;
  std::byte* next = accumulator_.Reserve(accumulator_bytes_);
  for (const Lane& lane : plan_->inline_lanes) {
    if (plan_->widening) {
      WidenScaled(dtype, buffers_.Input(lane), next, lane.count, plan_->widening->headroom);
    } else if (lane.input_part != kNoPart) {
      std::memcpy(next, buffers_.Input(lane), lane.count * element);
    } else {
      std::memset(next, 0, lane.count * element);
    }
    next += lane.count * element;
  }
}

void Exchange::MergeAccumulator(const Step& step) {
  const std::byte* sources[1 + kArityInHost];
  for (std::size_t i = 0; const int rank : step.sources) {
    sources[i++] = rank < 0 ? accumulator_.data() : PayloadFrom(rank, accumulator_bytes_);
  }
  if (!error_.ok()) return;
  const Reduction reduction = DoublingReduction();
  CombineSources(reduction, step.final_op, {sources, step.sources.size()}, accumulator_.data(),
                 accumulator_bytes_ / SizeOf(reduction.dtype));
}

void Exchange::StoreAccumulator() const {
  const DType dtype = buffers_.reduction.dtype;
  for (const std::byte* next = accumulator_.data(); const Lane& lane : plan_->inline_lanes) {
    if (plan_->widening) {
      NarrowScaled(dtype, next, buffers_.Output(lane), lane.count, plan_->widening->headroom);
    } else if (lane.output_part != kNoPart) {
      std::memcpy(buffers_.Output(lane), next, lane.count * SizeOf(dtype));
    }
    next += lane.count * SizeOf(dtype);
  }
}

bool Exchange::Needs(int rank) const {
  const std::size_t slot = pattern_->SlotOf(rank);
  return slot < pattern_->peers.size() && (received_ & issued_ & ~unsent_ & (1U << slot)) == 0;
}

bool Exchange::Expects(int rank) const {
  const std::size_t slot = pattern_->SlotOf(rank);
  return slot < pattern_->peers.size() && (received_ & (1U << slot)) == 0;
}

std::vector<int> Exchange::Awaited() const {
  std::vector<int> ranks;
  for (std::size_t at = step_; at < pattern_->steps.size() && ranks.empty(); ++at) {
    for (const int rank : pattern_->steps[at].sources) {
      if (rank >= 0 && messages_[pattern_->SlotOf(rank)] == nullptr) ranks.push_back(rank);
    }
  }
  return ranks;
}

void Exchange::Clear() {
  for (; received_ != 0; received_ &= received_ - 1) {
    Release(std::exchange(messages_[std::countr_zero(received_)], nullptr));
  }
  if (!error_.ok()) error_ = {};
}

}  // namespace plait
