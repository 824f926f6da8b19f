// Stands in for the strided parts of a lane: a window of pieces in contiguous slots, used in turn.
#pragma once

#include <algorithm>

#include "collective/engine/port.h"
#include "tensor/strided.h"

namespace plait {

class Packing {
 public:
  Packing() = default;
  // Its slots lie at `scratch_bytes`, which it advances, in the memory that Place gives it.
  Packing(const Plan& plan, const Lane& lane, const Buffers& buffers, std::size_t& scratch_bytes)
      : element_(SizeOf(buffers.reduction.dtype)),
        piece_bytes_(plan.PieceOf(lane) * element_),
        window_(plan.window) {
    const auto reads = [](const Step& step) {
      return step.sources.empty() ? !step.credit : std::ranges::count(step.sources, kOwnInput) > 0;
    };
    if (std::ranges::any_of(lane.steps, reads))
      input_ = Buffers::Strided(buffers.strided_inputs, lane.input_part);
    if (std::ranges::any_of(lane.steps, Writes))
      output_ = Buffers::Strided(buffers.strided_outputs, lane.output_part);
    const std::size_t bytes = std::min(lane.count * element_, window_ * piece_bytes_);
    input_at_ = scratch_bytes;
    if (packs() && input_ != output_) scratch_bytes += bytes;
    output_at_ = scratch_bytes;
    if (unpacks()) scratch_bytes += bytes;
    for (StridedPart* part : {&input_, &output_}) part->first += lane.at * element_;
  }
  void Place(std::byte* scratch) { scratch_ = scratch; }

  bool packs() const { return input_.tensor != nullptr; }
  bool unpacks() const { return output_.tensor != nullptr; }
  // Then a piece must have left the lane before the one a window later enters it.
  explicit operator bool() const { return packs() || unpacks(); }

  std::byte* Input(std::size_t piece) const { return Slot(input_at_, piece); }
  std::byte* Output(std::size_t piece) const { return Slot(output_at_, piece); }

  // It does nothing for a piece that it has packed before. They come in order.
  void Enter(std::size_t piece, std::size_t count) {
    if (!packs() || piece < packed_) return;
    Pack(*input_.tensor, input_.first + piece * piece_bytes_, count * element_, Input(piece));
    ++packed_;
  }
  // After each step.
  void Store(const Step& step, std::size_t piece, std::size_t count) const {
    if (!unpacks() || !Writes(step) || step.gives_partial()) return;
    Unpack(Output(piece), *output_.tensor, output_.first + piece * piece_bytes_, count * element_);
  }

 private:
  static bool Writes(const Step& step) { return !step.sources.empty() && !step.credit; }
  std::byte* Slot(std::size_t at, std::size_t piece) const {
    return scratch_ + at + piece % window_ * piece_bytes_;
  }

  std::size_t element_ = 1;
  std::size_t piece_bytes_ = 0;
  std::size_t window_ = 1;
  StridedPart input_;
  StridedPart output_;
  std::byte* scratch_ = nullptr;
  std::size_t input_at_ = 0;
  std::size_t output_at_ = 0;
  std::size_t packed_ = 0;
};

}  // namespace plait
