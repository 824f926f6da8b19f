#include "tensor/compress.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "tensor/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/compress.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace plait::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kBlock = kCompressedBlock;
using Floats = hn::CappedTag<float, 16>;
using Words = hn::RebindToSigned<Floats>;
using Halves = hn::Rebind<std::int16_t, Floats>;
using Bytes = hn::Rebind<std::int8_t, Floats>;

// As bits, in which NaN is above infinity.
std::int32_t LargestMagnitude(const float* block) {
  const Words words;
  auto largest = hn::Zero(words);
  for (std::size_t i = 0; i < kBlock; i += hn::Lanes(words))
    largest = hn::Max(largest, hn::BitCast(words, hn::Abs(hn::LoadU(Floats(), block + i))));
  return hn::GetLane(hn::MaxOfLanes(words, largest));
}

// These work on a whole block. A shorter one goes through a copy.

void Encode(const float* block, float /*scale*/, std::int16_t* out) {
  const Words words;
  for (std::size_t i = 0; i < kBlock; i += hn::Lanes(words)) {
    const auto bits = hn::BitCast(words, hn::LoadU(Floats(), block + i));
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(words, 0x7fff)), odd));
    hn::StoreU(hn::DemoteTo(Halves(), rounded), Halves(), out + i);
  }
}

void Encode(const float* block, float scale, std::int8_t* out) {
  const auto inverse = hn::Set(Floats(), 1 / scale);
  for (std::size_t i = 0; i < kBlock; i += hn::Lanes(Floats())) {
    const auto steps = hn::NearestInt(hn::Mul(hn::LoadU(Floats(), block + i), inverse));
    hn::StoreU(hn::DemoteTo(Bytes(), steps), Bytes(), out + i);
  }
}

hn::Vec<Floats> Decode(const std::int16_t* in, float /*scale*/) {
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), hn::LoadU(Halves(), in))));
}

hn::Vec<Floats> Decode(const std::int8_t* in, float scale) {
  const auto steps = hn::ConvertTo(Floats(), hn::PromoteTo(Words(), hn::LoadU(Bytes(), in)));
  return hn::Mul(steps, hn::Set(Floats(), scale));
}

hn::Vec<Floats> Decode(const float* in, float /*scale*/) { return hn::LoadU(Floats(), in); }

template <typename Code>
void DecodeBlock(const Code* in, float scale, Into into, float* block) {
  for (std::size_t i = 0; i < kBlock; i += hn::Lanes(Floats())) {
    auto value = Decode(in + i, scale);
    if (into == Into::kAdd) value = hn::Add(hn::LoadU(Floats(), block + i), value);
    if (into == Into::kSubtract) value = hn::Sub(hn::LoadU(Floats(), block + i), value);
    hn::StoreU(value, Floats(), block + i);
  }
}

template <typename Code>
constexpr std::size_t ScaleBytes(std::size_t count) {
  return sizeof(Code) == 1 ? (count + kBlock - 1) / kBlock * sizeof(float) : 0;
}

template <typename Code>
bool EncodeAll(std::span<const float> values, std::byte* out) {
  constexpr auto kHuge = std::bit_cast<std::int32_t>(0x1p127F);  // It might round to infinity.
  auto* codes = reinterpret_cast<Code*>(out + ScaleBytes<Code>(values.size()));
  std::array<float, kBlock> short_block = {};
  std::array<Code, kBlock> short_codes = {};
  for (std::size_t at = 0; at < values.size(); at += kBlock) {
    const std::size_t count = std::min(kBlock, values.size() - at);
    const bool whole = count == kBlock;
    if (!whole) std::copy_n(&values[at], count, short_block.data());
    const float* block = whole ? &values[at] : short_block.data();
    const std::int32_t largest = LargestMagnitude(block);
    if (largest >= kHuge) return false;
    const float scale = std::max(std::bit_cast<float>(largest) / 127, 0x1p-126F);
    if constexpr (sizeof(Code) == 1) std::memcpy(out + ScaleBytes<Code>(at), &scale, sizeof scale);
    Encode(block, scale, whole ? codes + at : short_codes.data());
    if (!whole) std::copy_n(short_codes.data(), count, codes + at);
  }
  return true;
}

template <typename Code>
void DecodeAll(const std::byte* in, Into into, std::span<float> values) {
  const auto* codes = reinterpret_cast<const Code*>(in + ScaleBytes<Code>(values.size()));
  for (std::size_t at = 0; at < values.size(); at += kBlock) {
    float scale = 1;
    if constexpr (sizeof(Code) == 1) std::memcpy(&scale, in + ScaleBytes<Code>(at), sizeof scale);
    const std::size_t count = std::min(kBlock, values.size() - at);
    if (count == kBlock) {
      DecodeBlock(codes + at, scale, into, &values[at]);
      continue;
    }
    std::array<float, kBlock> short_block = {};
    std::array<Code, kBlock> short_codes = {};
    std::copy_n(codes + at, count, short_codes.data());
    if (into != Into::kStore) std::copy_n(&values[at], count, short_block.data());
    DecodeBlock(short_codes.data(), scale, into, short_block.data());
    std::copy_n(short_block.data(), count, &values[at]);
  }
}

}  // namespace

bool EncodeValues(Compression compression, std::span<const float> values, std::byte* out) {
  return compression == Compression::kInt8 ? EncodeAll<std::int8_t>(values, out)
                                           : EncodeAll<std::int16_t>(values, out);
}

void DecodeValues(Compression compression, const std::byte* in, Into into,
                  std::span<float> values) {
  if (compression == Compression::kNone) return DecodeAll<float>(in, into, values);
  compression == Compression::kInt8 ? DecodeAll<std::int8_t>(in, into, values)
                                    : DecodeAll<std::int16_t>(in, into, values);
}

}  // namespace plait::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait {

HWY_EXPORT(EncodeValues);
HWY_EXPORT(DecodeValues);

std::size_t CompressedBytes(Compression compression, std::size_t count) {
  const std::size_t blocks = (count + kCompressedBlock - 1) / kCompressedBlock;
  const std::size_t bytes =
      compression == Compression::kInt8 ? count + blocks * sizeof(float) : 2 * count;
  return std::min(bytes, count * sizeof(float));
}

std::size_t Compress(Compression compression, std::span<const float> values, std::byte* out) {
  const StandardFloatMode mode;
  const std::size_t bytes = CompressedBytes(compression, values.size());
  if (bytes < values.size_bytes() && HWY_DYNAMIC_DISPATCH(EncodeValues)(compression, values, out))
    return bytes;
  std::memcpy(out, values.data(), values.size_bytes());
  return values.size_bytes();
}

void Decompress(Compression compression, std::span<const std::byte> bytes, Into into,
                std::span<float> values) {
  const StandardFloatMode mode;
  if (bytes.size() == values.size_bytes()) compression = Compression::kNone;
  HWY_DYNAMIC_DISPATCH(DecodeValues)(compression, bytes.data(), into, values);
}

}  // namespace plait
#endif
