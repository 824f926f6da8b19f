// PlanRun's way with a lane whose memory is an accelerator's.
//
// Each step is a track of batches, one for each piece: upload what has come, combine, and download
// what is to go. A piece counts as combined once its batch has ended. So copies in both directions,
// kernels and the links all work at once, each on another piece.

#include "collective/engine/plan_run.h"

namespace plait {

bool PlanRun::AdvanceOnDevice(std::size_t lane, Port& port) {
  const LaneState& state = lanes_[lane];
  const std::vector<Step>& steps = plan_->lanes[lane].steps;
  bool moved = false;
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
  return moved;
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
    const bool wide = plan_->widening && wide_[i];
    sources_[i] = device_->Upload(sources_[i], wide ? piece.count * partial_bytes_ : bytes,
                                  reduces ? nullptr : piece.output);
  }
  ReleaseSources(state, *end);
  std::byte* result = ResultOf(step, piece);
  if (reduces && plan_->widening) {
    partials_.Merge(*device_, sources_, wide_, step.final_op, result, piece.count);
  } else if (reduces) {
    const Reduction& reduction = buffers_.reduction;
    device_->Add(command::Reduce{reduction.dtype, reduction.op,
                                 step.final_op ? reduction.divisor : 1, sources_, result,
                                 piece.count});
  } else if (!sources_.empty() && sources_[0] != piece.output) {
    device_->Add(command::Copy{piece.output, sources_[0], bytes});
  }
  if (step.targets.empty()) {
    // The piece stays here.
  } else if (sources_.size() == 1 && step.sources[0] >= 0) {
    device_->PassOnUpload();
  } else {
    device_->Download(sources_.empty() ? piece.input : result, ResultBytes(step, piece));
  }
  device_->Submit(TrackOf(state));
  return true;
}

}  // namespace plait
