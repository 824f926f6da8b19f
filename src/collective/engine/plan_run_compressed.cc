// The steps of a plan that take pieces from other hosts compressed, or send them so.

#include <array>

#include "collective/engine/plan_run.h"
#include "tensor/compress.h"

namespace plait {
namespace {

std::span<float> Floats(const std::byte* data, std::size_t count) {
  return {reinterpret_cast<float*>(const_cast<std::byte*>(data)), count};
}

}  // namespace

// A slot has room for a piece as it is.
void PlanRun::AddSlots(const Lane& lane, std::size_t& scratch_bytes) {
  lanes_.back().first_slot = slots_.size();
  for (std::size_t slot = 0; slot < std::min(plan_->window, lanes_.back().pieces); ++slot) {
    slots_.push_back({scratch_bytes});
    scratch_bytes += std::min(lane.count, plan_->PieceOf(lane)) * sizeof(float);
  }
}

// The plain sources come first, and then the others in their order.
bool PlanRun::MergeCompressed(const Step& step, const StepState& state, const Piece& piece) {
  std::size_t plain = 0;
  compressed_sources_.clear();
  for (std::size_t i = 0, inflow = state.first_inflow; i < step.sources.size(); ++i) {
    const std::size_t bytes = step.sources[i] < 0
                                  ? piece.count * sizeof(float)
                                  : inflows_[inflow++].held.front()->header.payload_bytes;
    if (bytes == piece.count * sizeof(float)) {
      sources_[plain++] = sources_[i];
    } else {
      compressed_sources_.emplace_back(sources_[i], bytes);
    }
  }
  if (compressed_sources_.empty()) return false;
  std::byte* result = ResultOf(step, piece);
  if (plain > 0)
    CombineSources(buffers_.reduction, false, {sources_.data(), plain}, result, piece.count);
  for (Into into = plain > 0 ? Into::kAdd : Into::kStore; const auto bytes : compressed_sources_)
    Decompress(plan_->compression, bytes, std::exchange(into, Into::kAdd),
               Floats(result, piece.count));
  if (step.final_op && buffers_.reduction.divisor != 1)
    Reduce(buffers_.reduction, std::array<const std::byte*, 1>{result}, result, piece.count);
  return true;
}

void PlanRun::CompressResult(std::size_t lane, const Step& step, std::size_t number,
                             const Piece& piece) {
  const std::byte* values = step.sources.empty() ? piece.input : ResultOf(step, piece);
  std::byte* residual = nullptr;
  if (buffers_.residual != nullptr) {
    const Lane& range = plan_->lanes[lane];
    residual = buffers_.residual + (range.at + number * plan_->PieceOf(range)) * sizeof(float);
    Reduce({DType::kFloat32, ReduceOp::kSum}, std::array<const std::byte*, 2>{values, residual},
           residual, piece.count);
    values = residual;
  }
  auto& [offset, size] = SlotOf(lane, number);
  size = Compress(plan_->compression, Floats(values, piece.count), scratch_ + offset);
  const std::span<const std::byte> sent(scratch_ + offset, size);
  if (residual != nullptr && size == piece.count * sizeof(float)) {
    std::fill_n(residual, size, std::byte{0});  // Nothing is lost, and a NaN must not stay.
  } else if (residual != nullptr) {
    Decompress(plan_->compression, sent, Into::kSubtract, Floats(residual, piece.count));
  }
  // So this rank has the very bits that the others will.
  if (step.final_op)
    Decompress(plan_->compression, sent, Into::kStore, Floats(piece.output, piece.count));
}

}  // namespace plait
