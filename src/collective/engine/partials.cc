#include "collective/engine/partials.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace plait {
namespace {

// The passes over so many elements stay in the first cache.
constexpr std::size_t kBlockElements = 2048;

struct alignas(64) WideBlock {
  std::array<std::byte, kBlockElements * sizeof(std::int64_t)> bytes;
};

// Magnitudes have the order of their bits, and NaN comes last.
std::int32_t MagnitudeBits(float value) { return std::bit_cast<std::int32_t>(value) & INT32_MAX; }

}  // namespace

void Partials::Merge(std::span<const std::byte* const> operands, const std::vector<bool>& wide,
                     bool final_op, std::byte* out, std::size_t count) const {
  const DType narrow = reduction_.dtype;
  const DType wider = Widened(narrow);
  WideBlock total;
  WideBlock next;
  for (std::size_t at = 0; at < count; at += kBlockElements) {
    const std::size_t some = std::min(kBlockElements, count - at);
    const auto load = [&](std::size_t i, WideBlock& block) -> const std::byte* {
      if (wide[i]) return operands[i] + at * SizeOf(wider);
      WidenScaled(narrow, operands[i] + at * SizeOf(narrow), block.bytes.data(), some,
                  widening_.headroom);
      return block.bytes.data();
    };
    const std::byte* so_far = load(0, total);
    for (std::size_t i = 1; i < operands.size(); ++i) {
      const bool last = i + 1 == operands.size();
      std::byte* to = last && !final_op ? out + at * SizeOf(wider) : total.bytes.data();
      Reduce({wider, reduction_.op, last && final_op ? reduction_.divisor : 1},
             std::array{so_far, load(i, next)}, to, some);
      so_far = to;
    }
    if (final_op) NarrowScaled(narrow, so_far, out + at * SizeOf(narrow), some, widening_.headroom);
  }
}

void Partials::Merge(DeviceRun& device, std::vector<const std::byte*> operands,
                     const std::vector<bool>& wide, bool final_op, std::byte* out,
                     std::size_t count) const {
  const DType narrow = reduction_.dtype;
  const DType wider = Widened(narrow);
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (wide[i]) continue;
    std::byte* copy = device.Temporary(count * SizeOf(wider));
    device.Add(command::Convert{narrow, true, copy, std::exchange(operands[i], copy), count});
    if (widening_.headroom == 0) continue;
    device.Add(
        command::Reduce{wider, ReduceOp::kMean, 1 << widening_.headroom, {copy}, copy, count});
  }
  std::byte* total = final_op ? device.Temporary(count * SizeOf(wider)) : out;
  device.Add(command::Reduce{wider, reduction_.op, final_op ? reduction_.divisor : 1,
                             std::move(operands), total, count});
  if (!final_op) return;
  for (int bit = 0; bit < widening_.headroom; ++bit) {
    device.Add(command::Reduce{wider, ReduceOp::kSum, 1, {total, total}, total, count});
  }
  device.Add(command::Convert{narrow, false, out, total, count});
}

std::size_t Partials::Round(std::byte* piece, std::size_t count) const {
  const DType narrow = reduction_.dtype;
  const std::span sums(reinterpret_cast<float*>(piece), count);
  const std::int32_t limit =
      MagnitudeBits(std::ldexp(widening_.rounded_below, -widening_.headroom));
  std::int32_t fits = -1;  // Negative until an element reaches the limit.
  for (const float sum : sums) fits &= MagnitudeBits(sum) - limit;

  WideBlock halves;
  std::array<float, kBlockElements> rounded;
  for (std::size_t at = 0; at < count; at += kBlockElements) {
    const std::size_t some = std::min(kBlockElements, count - at);
    NarrowScaled(narrow, piece + at * sizeof(float), halves.bytes.data(), some, widening_.headroom);
    if (fits < 0) {
      std::memcpy(piece + at * SizeOf(narrow), halves.bytes.data(), some * SizeOf(narrow));
      continue;
    }
    // The small ones are rounded here too, or a result would depend on where the pieces end.
    WidenScaled(narrow, halves.bytes.data(), reinterpret_cast<std::byte*>(rounded.data()), some,
                widening_.headroom);
    for (std::size_t i = 0; i < some; ++i) {
      if (MagnitudeBits(sums[at + i]) < limit) sums[at + i] = rounded[i];
    }
  }
  return count * (fits < 0 ? SizeOf(narrow) : sizeof(float));
}

}  // namespace plait
