#include "collective/engine/plan_run.h"

#include <algorithm>

#include "tensor/compress.h"

namespace plait {

void PlanRun::Start(const Plan& plan, const Buffers& buffers, DeviceRun* device) {
  plan_ = &plan;
  device_ = device;
  buffers_ = buffers;
  const DType dtype = buffers.reduction.dtype;
  if (plan.widening) partials_ = {buffers.reduction, *plan.widening};
  element_bytes_ = SizeOf(dtype);
  partial_bytes_ = SizeOf(plan.widening ? Widened(dtype) : dtype);
  reached_ = revoked_ = false;
  unfinished_lanes_ = plan.lanes.size();

  constexpr std::size_t kLine = 64;
  std::size_t scratch_bytes = 0;
  for (std::uint32_t l = 0; const Lane& lane : plan.lanes) {
    const std::size_t piece = plan.PieceOf(lane);
    lanes_.push_back({.pieces = (lane.count + piece - 1) / piece, .first_step = steps_.size()});
    if (plan.in_scratch && std::ranges::any_of(lane.steps, &Step::gives_partial)) {
      lanes_.back().scratch_at = scratch_bytes;
      scratch_bytes += std::min(lane.count, plan.window * piece) * partial_bytes_;
    }
    if (std::ranges::any_of(lane.steps, &Step::compresses)) AddSlots(lane, scratch_bytes);
    if (!buffers.strided_inputs.empty() || !buffers.strided_outputs.empty()) {
      scratch_bytes = (scratch_bytes + kLine - 1) / kLine * kLine;
      lanes_.back().packing = Packing(plan, lane, buffers, scratch_bytes);
      scratch_bytes = (scratch_bytes + kLine - 1) / kLine * kLine;
    }
    for (std::uint32_t s = 0; const Step& step : lane.steps) {
      steps_.push_back({.first_inflow = by_flow_.size(), .first_outflow = outflows_.size()});
      for (const int rank : step.sources) {
        if (rank < 0) continue;
        if (by_flow_.size() == inflows_.size()) inflows_.emplace_back();
        Inflow& inflow = inflows_[by_flow_.size()];
        inflow = {rank, step.receive_tag, l, s, 0, std::move(inflow.held)};
        by_flow_.push_back(static_cast<std::uint32_t>(by_flow_.size()));
      }
      for (const int rank : step.targets) outflows_.push_back({rank, l, Messages(l, step)});
      ++s;
    }
    MarkReady(l++);
  }
  std::ranges::sort(by_flow_, {},
                    [&](std::uint32_t i) { return std::pair(inflows_[i].rank, inflows_[i].tag); });
  if (scratch_bytes == 0) return;
  scratch_ =
      device != nullptr ? device->Allocate(scratch_bytes) : host_scratch_.Reserve(scratch_bytes);
  for (LaneState& lane : lanes_) lane.packing.Place(scratch_);
}

// Returns by_flow_.size() if there is none.
std::size_t PlanRun::FindInflow(int rank, std::uint64_t tag) const {
  const auto flow = [&](std::uint32_t i) {
    return std::pair<int, std::uint64_t>(inflows_[i].rank, inflows_[i].tag);
  };
  const auto found = std::ranges::lower_bound(by_flow_, std::pair(rank, tag), {}, flow);
  return found != by_flow_.end() && flow(*found) == std::pair(rank, tag) ? *found : by_flow_.size();
}

PlanRun::Piece PlanRun::PieceOf(std::size_t lane, std::size_t number) const {
  const Lane& range = plan_->lanes[lane];
  const std::size_t piece = plan_->PieceOf(range);
  const std::size_t at = number * piece;
  const std::size_t count = std::min(piece, range.count - at);
  const Packing& packing = lanes_[lane].packing;
  std::byte* output = packing.unpacks() ? packing.Output(number) : buffers_.Output(range, at);
  const std::optional<std::size_t> slots = lanes_[lane].scratch_at;
  return {packing.packs() ? packing.Input(number) : buffers_.Input(range, at), output,
          slots ? scratch_ + *slots + number % plan_->window * piece * partial_bytes_ : output,
          count};
}

// How many messages each flow of the step carries.
std::size_t PlanRun::Messages(std::size_t lane, const Step& step) const {
  const std::size_t pieces = lanes_[lane].pieces;
  return step.credit ? pieces - std::min(pieces, plan_->window) : pieces;
}

bool PlanRun::Fits(const Step& step, const Piece& piece, std::size_t payload_bytes) const {
  if (step.credit) return payload_bytes == 0;
  return payload_bytes == piece.count * element_bytes_ ||
         (step.sources.size() > 1 && payload_bytes == piece.count * partial_bytes_) ||
         (plan_->compression != Compression::kNone &&
          payload_bytes == CompressedBytes(plan_->compression, piece.count));
}

std::size_t PlanRun::ResultBytes(const Step& step, const Piece& piece) const {
  return step.credit ? 0 : piece.count * (step.gives_partial() ? partial_bytes_ : element_bytes_);
}

bool PlanRun::Accept(int rank, Message* message) {
  const Header& header = message->header;
  if (header.type != kPieceMessage) return false;
  const std::size_t index = FindInflow(rank, header.words[0]);
  if (index < by_flow_.size()) {
    Inflow& inflow = inflows_[index];
    const Step& step = plan_->lanes[inflow.lane].steps[inflow.step];
    if (header.words[1] == inflow.received && inflow.received < Messages(inflow.lane, step) &&
        Fits(step, PieceOf(inflow.lane, inflow.received), header.payload_bytes)) {
      ++inflow.received;
      inflow.held.Push(message);
      MarkReady(inflow.lane);
      return true;
    }
  }
  error_ = ProtocolError(rank);
  Release(message);
  return true;
}

std::byte* PlanRun::PlaceFor(int rank, const Header& header) const {
  if (device_ != nullptr) return nullptr;
  const std::size_t index = FindInflow(rank, header.words[0]);
  if (header.type != kPieceMessage || index == by_flow_.size()) return nullptr;
  const Inflow& inflow = inflows_[index];
  const Step& step = plan_->lanes[inflow.lane].steps[inflow.step];
  if (step.credit || step.sources.size() != 1 || header.words[1] != inflow.received ||
      inflow.received >= Admitted(inflow.lane, inflow.step)) {
    return nullptr;
  }
  const Piece piece = PieceOf(inflow.lane, inflow.received);
  return header.payload_bytes == piece.count * element_bytes_ ? piece.output : nullptr;
}

void PlanRun::OnSent(std::uint32_t cookie) {
  ++outflows_[cookie].sent;
  MarkReady(outflows_[cookie].lane);
}

void PlanRun::MarkReady(std::size_t lane) {
  if (!std::exchange(lanes_[lane].ready, true)) ready_.Push(lane);
}

// How many pieces the links have finished sending to every target.
std::size_t PlanRun::Sent(const Step& step, const StepState& state) const {
  std::size_t least = state.issued;
  for (std::size_t i = 0; i < step.targets.size(); ++i) {
    least = std::min(least, outflows_[state.first_outflow + i].sent);
  }
  return least;
}

// How many pieces the step has no more use for.
std::size_t PlanRun::Passed(std::size_t lane, std::size_t step) const {
  const Step& planned = plan_->lanes[lane].steps[step];
  const StepState& state = steps_[lanes_[lane].first_step + step];
  if (planned.targets.empty()) return state.combined;
  return Lends(lane, planned) ? state.issued : Sent(planned, state);
}

// How many pieces the step may have started.
std::size_t PlanRun::Admitted(std::size_t lane, std::size_t step) const {
  if (step > 0) return Passed(lane, step - 1);
  const LaneState& state = lanes_[lane];
  const std::size_t last = plan_->lanes[lane].steps.size() - 1;
  if (state.packing) return std::min(state.pieces, Passed(lane, last) + plan_->window);
  // A lone step takes what comes, so that a slow target never makes pieces pile up here.
  if (last == 0) return state.pieces;
  // A piece that has come to the last step has left its place in scratch memory.
  return std::min(state.pieces, steps_[state.first_step + last].combined + plan_->window);
}

bool PlanRun::Advance(Port& port) {
  if (!reached_) {
    reached_ = true;
    for (const Outflow& outflow : outflows_) reached_ &= port.Reach(outflow.rank);
    for (const std::uint32_t index : by_flow_) reached_ &= port.Reach(inflows_[index].rank);
    if (!reached_) return false;
  }
  // The device does not say whose batch has ended.
  for (std::size_t lane = 0; device_ != nullptr && lane < lanes_.size(); ++lane) MarkReady(lane);
  for (std::size_t left = ready_.size(); left > 0 && !revoked_; --left) {
    const std::size_t lane = ready_.Pop();
    lanes_[lane].ready = false;
    if (AdvanceLane(lane, port)) MarkReady(lane);
  }
  return !ready_.empty() && !revoked_;
}

bool PlanRun::AdvanceLane(std::size_t lane, Port& port) {
  LaneState& state = lanes_[lane];
  if (state.finished) return false;
  const bool moved = device_ != nullptr ? AdvanceOnDevice(lane, port) : AdvanceOnHost(lane, port);
  const auto steps = std::span(steps_).subspan(state.first_step, plan_->lanes[lane].steps.size());
  state.finished =
      std::ranges::all_of(steps, [&](const StepState& it) { return it.issued == state.pieces; });
  if (state.finished) --unfinished_lanes_;
  return moved && !state.finished;
}

bool PlanRun::AdvanceOnHost(std::size_t lane, Port& port) {
  const LaneState& state = lanes_[lane];
  bool moved = false;
  const std::vector<Step>& steps = plan_->lanes[lane].steps;
  for (std::size_t s = 0; s < steps.size(); ++s) {
    StepState& progress = steps_[state.first_step + s];
    if (progress.combined < Admitted(lane, s)) moved |= Combine(lane, steps[s], progress, port);
    // The lender has given up, and its notice is on its way. What was read must go no further.
    if (revoked_) return false;
    if (progress.issued < progress.combined) moved |= Send(lane, steps[s], progress, port);
  }
  return moved;
}

std::optional<std::size_t> PlanRun::FindSources(const Step& step, const StepState& state,
                                                const Piece& piece) {
  std::size_t end = state.first_inflow;
  sources_.clear();
  wide_.clear();
  for (const int rank : step.sources) {
    bool wide = rank == kOwnOutput;
    if (rank < 0) {
      sources_.push_back(rank == kOwnInput ? piece.input : piece.partial);
    } else if (const Fifo<Message*>& held = inflows_[end++].held; !held.empty()) {
      sources_.push_back(held.front()->payload);
      wide = held.front()->header.payload_bytes > piece.count * element_bytes_;
    } else {
      return std::nullopt;
    }
    if (plan_->widening) wide_.push_back(wide);
  }
  return end;
}

void PlanRun::ReleaseSources(const StepState& state, std::size_t end) {
  for (std::size_t i = state.first_inflow; i < end; ++i) {
    Message* message = inflows_[i].held.Pop();
    revoked_ |= !message->Intact();
    Release(message);
  }
}

bool PlanRun::Combine(std::size_t lane, const Step& step, StepState& state, Port& port) {
  if (step.credit) {
    if (!step.sources.empty() && state.combined < Messages(lane, step)) {
      Fifo<Message*>& held = inflows_[state.first_inflow].held;
      if (held.empty()) return false;
      Release(held.Pop());
    }
    ++state.combined;
    return true;
  }
  if (step.compresses && state.combined >= Sent(step, state) + plan_->window) return false;
  const Piece piece = PieceOf(lane, state.combined);
  const std::optional<std::size_t> end = FindSources(step, state, piece);
  if (!end) return false;
  Packing& packing = lanes_[lane].packing;
  packing.Enter(state.combined, piece.count);
  if (plan_->compression != Compression::kNone && MergeCompressed(step, state, piece)) {
    // That is all.
  } else if (sources_.size() > 1) {
    Merge(step, piece, port.peers->team());
  } else if (!sources_.empty() && sources_[0] != piece.output) {
    Copy(lane, step, piece, *port.peers);
  }
  ReleaseSources(state, *end);
  if (step.compresses) CompressResult(lane, step, state.combined, piece);
  packing.Store(step, state.combined, piece.count);
  ++state.combined;
  return true;
}

void PlanRun::Merge(const Step& step, const Piece& piece, Team& team) {
  constexpr std::size_t kMostSources = 8;
  std::byte* result = ResultOf(step, piece);
  if (plan_->widening) return partials_.Merge(sources_, wide_, step.final_op, result, piece.count);
  if (sources_.size() > kMostSources)
    return CombineSources(buffers_.reduction, step.final_op, sources_, result, piece.count);
  team.Share(piece.count * element_bytes_, [&](std::size_t at, std::size_t bytes) {
    const std::byte* slices[kMostSources];
    for (std::size_t i = 0; i < sources_.size(); ++i) slices[i] = sources_[i] + at;
    CombineSources(buffers_.reduction, step.final_op, {slices, sources_.size()}, result + at,
                   bytes / element_bytes_);
  });
}

void PlanRun::Copy(std::size_t lane, const Step& step, const Piece& piece, PeerTable& peers) const {
  const std::size_t bytes = piece.count * element_bytes_;
  if (plan_->streams && step.targets.empty() && !lanes_[lane].packing.unpacks()) {
    peers.output_copier().Copy(piece.output, sources_[0], bytes, &peers.team());
  } else if (buffers_.mapped) {
    // A peer may just have read what this overwrites.
    peers.copier().Copy(piece.output, sources_[0], bytes, &peers.team());
  } else {
    peers.team().Share(bytes, [&](std::size_t at, std::size_t slice) {
      CachedCopy(piece.output + at, sources_[0] + at, slice);
    });
  }
}

bool PlanRun::Send(std::size_t lane, const Step& step, StepState& state, Port& port) {
  const std::size_t unsent = state.issued - Sent(step, state);
  if (unsent >= plan_->window) return false;
  // Targets that keep in step share one copy of each piece.
  const auto backlogged = [&](int rank) { return port.link(rank).Backlogged(); };
  if (unsent > 0 && step.targets.size() > 1 && std::ranges::any_of(step.targets, backlogged)) {
    return false;
  }
  const std::size_t number = state.issued++;
  const Piece piece = PieceOf(lane, number);
  const bool staged = device_ != nullptr && !step.credit;
  std::byte* result = staged ? device_->Payload(TrackOf(state), number) : ResultOf(step, piece);
  const std::size_t bytes =
      step.rounds ? partials_.Round(result, piece.count) : ResultBytes(step, piece);
  Outgoing outgoing = {.header = {.payload_bytes = static_cast<std::uint32_t>(bytes),
                                  .type = kPieceMessage,
                                  .words = {step.send_tag, number, port.transfer}},
                       .payload = step.sources.empty() && !staged ? piece.input : result,
                       .cookie = static_cast<std::uint32_t>(state.first_outflow),
                       .lend = Lends(lane, step) && device_ == nullptr && !step.credit,
                       .content = step.targets.size() > 1 ? port.peers->NewContent() : 0,
                       .team = &port.peers->team()};
  if (step.compresses) {
    outgoing.payload = scratch_ + SlotOf(lane, number).at;
    outgoing.header.payload_bytes = static_cast<std::uint32_t>(SlotOf(lane, number).bytes);
    outgoing.lend = false;
  }
  for (const int rank : step.targets) {
    if (number >= Messages(lane, step) || port.Send(rank, outgoing))
      ++outflows_[outgoing.cookie].sent;
    ++outgoing.cookie;
  }
  return true;
}

bool PlanRun::Needs(int rank) const { return std::ranges::binary_search(Awaited(), rank); }

bool PlanRun::Expects(int rank) const {
  return std::ranges::any_of(by_flow_, [&](std::uint32_t index) {
    const Inflow& inflow = inflows_[index];
    const Step& step = plan_->lanes[inflow.lane].steps[inflow.step];
    return inflow.rank == rank && inflow.received < Messages(inflow.lane, step);
  });
}

std::vector<int> PlanRun::Awaited() const {
  std::vector<int> ranks;
  for (const std::uint32_t index : by_flow_) {
    const Inflow& inflow = inflows_[index];
    const Step& step = plan_->lanes[inflow.lane].steps[inflow.step];
    if (inflow.received < Messages(inflow.lane, step)) ranks.push_back(inflow.rank);
  }
  for (const Outflow& outflow : outflows_) {
    if (outflow.sent < outflow.messages) ranks.push_back(outflow.rank);
  }
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

void PlanRun::Clear() {
  for (const std::uint32_t index : by_flow_) {
    for (Fifo<Message*>& held = inflows_[index].held; !held.empty();) Release(held.Pop());
  }
  while (!ready_.empty()) ready_.Pop();
  lanes_.clear();
  steps_.clear();
  by_flow_.clear();
  outflows_.clear();
  slots_.clear();
  error_ = {};
  if (host_scratch_.capacity() > (4 << 20)) host_scratch_ = {};
}

}  // namespace plait
