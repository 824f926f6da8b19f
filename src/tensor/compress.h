// Float32 values in fewer bytes, for the way between hosts. In SIMD, dispatched at run time.
//
// bfloat16 rounds to nearest even. int8 gives each block of values a float32 scale, its largest
// magnitude over 127, and each value the nearest multiple of that: first all scales, then all
// values. Values are left as they are if any is NaN, infinite or huge, so the size says which form
// they have.
#pragma once

#include <cstddef>
#include <span>

#include "plait/call_options.h"

namespace plait {

inline constexpr std::size_t kCompressedBlock = 256;

// Of `count` values that are not left as they are.
std::size_t CompressedBytes(Compression compression, std::size_t count);

// `out` has room for the values as they are. Gives the bytes that it has written.
std::size_t Compress(Compression compression, std::span<const float> values, std::byte* out);

enum class Into : std::uint8_t { kStore, kAdd, kSubtract };

// `bytes` are what Compress has written. The result is the same on every processor.
void Decompress(Compression compression, std::span<const std::byte> bytes, Into into,
                std::span<float> values);

}  // namespace plait
