// Messages with storage of their own, recycled so that a steady stream allocates nothing.
#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "base/scratch.h"
#include "transport/link.h"

namespace plait {

struct Parcel : Message {
  void KeepKey(std::string_view text) { key = key_storage.assign(text); }

  // Copies header.payload_bytes from `from`.
  void KeepPayload(const std::byte* from) {
    std::byte* to = storage.Reserve(header.payload_bytes);
    if (header.payload_bytes > 0) std::memcpy(to, from, header.payload_bytes);
    payload = to;
  }

  std::string key_storage;
  Scratch storage;
  // For a loan: what its link needs to hand it back.
  BufferOwner* lender = nullptr;
  std::uint32_t cookie = 0;
};

class ParcelPool {
 public:
  std::unique_ptr<Parcel> Take() {
    if (spare_.empty()) return std::make_unique<Parcel>();
    std::unique_ptr<Parcel> parcel = std::move(spare_.back());
    spare_.pop_back();
    spare_bytes_ -= Weight(*parcel);
    return parcel;
  }

  void Recycle(std::unique_ptr<Parcel> parcel) {
    if (spare_bytes_ + Weight(*parcel) > kMostSpareBytes) return;
    spare_bytes_ += Weight(*parcel);
    spare_.push_back(std::move(parcel));
  }

 private:
  static constexpr std::size_t kMostSpareBytes = 3 << 20;
  static std::size_t Weight(const Parcel& parcel) { return 4096 + parcel.storage.capacity(); }

  std::vector<std::unique_ptr<Parcel>> spare_;
  std::size_t spare_bytes_ = 0;
};

}  // namespace plait
