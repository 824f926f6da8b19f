// The encoding of control messages: little-endian integers and length-prefixed strings.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "plait/status.h"

namespace plait {

static_assert(std::endian::native == std::endian::little, "the wire formats are little-endian");

template <typename T>
concept WireScalar = std::is_integral_v<T> || std::is_enum_v<T>;

class WireWriter {
 public:
  template <WireScalar T>
  WireWriter& Put(T value) {
    return PutRaw({reinterpret_cast<const char*>(&value), sizeof value});
  }
  WireWriter& PutRaw(std::string_view bytes) {
    bytes_ += bytes;
    return *this;
  }
  WireWriter& PutString(std::string_view text) {
    return Put(static_cast<std::uint32_t>(text.size())).PutRaw(text);
  }
  // Cuts a message of more than 16 KiB.
  WireWriter& PutStatus(const Status& status);

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

// Reading past the end gives zeros and empty strings, so callers check once, with Finished.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  template <WireScalar T>
  T Get() {
    if constexpr (std::is_same_v<T, bool>) {
      return Get<std::uint8_t>() != 0;
    } else {
      T value{};
      const std::string_view bytes = GetRaw(sizeof value);
      bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
      return value;
    }
  }
  std::string_view GetRaw(std::size_t size);
  std::string_view GetString() { return GetRaw(Get<std::uint32_t>()); }
  Status GetStatus();

  // Whether all that was read was there and well-formed, and nothing is left.
  bool Finished() const { return ok_ && rest_.empty(); }

 private:
  std::string_view rest_;
  bool ok_ = true;
};

}  // namespace plait
