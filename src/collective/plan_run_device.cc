// PlanRun's way with a lane whose memory is an accelerator's.
//
// Each step is a track of batches, one for each piece: upload what has come, combine, and download
// what is to go. A piece counts as combined once its batch has ended. So copies in both directions,
// kernels and the links all work at once, each on another piece.

#include "collective/plan_run.h"

namespace plait {

bool PlanRun::AdvanceOnDevice(std::size_t lane, Port& port) {
  LaneState& state = lanes_[lane];
  const std::vector<Step>& steps = plan_->lanes[lane].steps;
  bool moved = plan_->in_scratch && LoadOnDevice(lane);
  for (std::size_t s = 0; s < steps.size(); ++s) {
    const Step& step = steps[s];
    StepState& progress = steps_[state.first_step + s];
    const std::size_t track = TrackOf(progress);
    if (step.credit) {
      if (progress.combined < Admitted(lane, s)) moved |= Combine(lane, step, progress, port);
    } else {
      const std::size_t gone = Sent(step, progress);
      const std::size_t next = device_->Submitted(track);
      device_->Retire(track, gone);
      if (next < std::min(Admitted(lane, s), gone + plan_->window)) {
        moved |= CombineOnDevice(lane, step, progress, next);
      }
      moved |= std::exchange(progress.combined, device_->Ended(track)) != progress.combined;
    }
    if (revoked_) return false;
    if (progress.issued < progress.combined) moved |= Send(lane, step, progress, port);
  }
  return (plan_->in_scratch && StoreOnDevice(lane)) || moved;
}

bool PlanRun::CombineOnDevice(std::size_t lane, const Step& step, const StepState& state,
                              std::size_t number) {
  const Piece piece = PieceOf(lane, number);
  const std::size_t bytes = piece.count * element_bytes_;
  const std::optional<std::size_t> end = FindSources(step, state, piece);
  if (!end) return false;
  const bool reduces = sources_.size() > 1;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    if (step.sources[i] < 0) continue;
    sources_[i] = device_->Upload(sources_[i], bytes, reduces ? nullptr : piece.output);
  }
  ReleaseSources(state, *end);
  if (reduces) {
    device_->Add(command::Reduce{reduction_.dtype, reduction_.op,
                                 step.final_op ? reduction_.divisor : 1, sources_, piece.output,
                                 piece.count});
  } else if (!sources_.empty() && sources_[0] != piece.output) {
    device_->Add(command::Copy{piece.output, sources_[0], bytes});
  }
  if (step.targets.empty()) {
    // The piece stays here.
  } else if (sources_.size() == 1 && step.sources[0] >= 0) {
    device_->PassOnUpload();
  } else {
    device_->Download(sources_.empty() ? piece.input : piece.output, bytes);
  }
  device_->Submit(TrackOf(state));
  return true;
}

bool PlanRun::LoadOnDevice(std::size_t lane) {
  LaneState& state = lanes_[lane];
  const std::size_t track = ScratchTrackOf(lane);
  const std::size_t number = device_->Submitted(track);
  const bool begins = number < std::min(state.pieces, state.stored + plan_->window);
  if (begins) {
    const Piece piece = PieceOf(lane, number);
    MoveOnDevice(piece.output, buffers_.Input(plan_->lanes[lane], number * plan_->piece),
                 piece.count, true);
    device_->Submit(track);
  }
  const std::size_t before = std::exchange(state.loaded, device_->Ended(track));
  device_->Retire(track, state.loaded);
  return begins || state.loaded != before;
}

bool PlanRun::StoreOnDevice(std::size_t lane) {
  LaneState& state = lanes_[lane];
  const std::size_t track = ScratchTrackOf(lane) + 1;
  const std::size_t number = device_->Submitted(track);
  const bool begins = number < Passed(lane, plan_->lanes[lane].steps.size() - 1);
  if (begins) {
    const Piece piece = PieceOf(lane, number);
    std::byte* output = buffers_.Output(plan_->lanes[lane], number * plan_->piece);
    if (output != nullptr) MoveOnDevice(output, piece.output, piece.count, false);
    device_->Submit(track);
  }
  const std::size_t before = std::exchange(state.stored, device_->Ended(track));
  device_->Retire(track, state.stored);
  return begins || state.stored != before;
}

void PlanRun::MoveOnDevice(std::byte* to, const std::byte* from, std::size_t count, bool loads) {
  if (plan_->widened) {
    device_->Add(command::Convert{buffers_.reduction.dtype, loads, to, from, count});
  } else {
    device_->Add(command::Copy{to, from, count * element_bytes_});
  }
}

}  // namespace plait
