// A bundle that crosses a link in pieces. Values in host memory are read and written where they
// are. Those on an accelerator go through pinned pieces, whose copies run while the link carries
// others.
#pragma once

#include <deque>
#include <optional>

#include "rendezvous/table.h"
#include "tensor/device_run.h"

namespace plait::rendezvous {

// Called from any thread when a copy has ended.
using Bell = std::function<void()>;

// The place of a bundle's next piece.
class Cursor {
 public:
  explicit Cursor(Bundle bundle) : bundle_(std::move(bundle)) { Skip(0); }

  bool done() const { return index_ == bundle_.size(); }
  // Of the current value, or 0.
  std::size_t left() const { return done() ? 0 : value()->bytes() - offset_; }
  const Value& value() const { return bundle_[index_]; }
  std::byte* data() const { return value()->data() + offset_; }
  // Also passes what is dead or empty.
  void Skip(std::size_t bytes);
  Bundle Take() { return std::move(bundle_); }

 private:
  Bundle bundle_;
  std::size_t index_ = 0;
  std::size_t offset_ = 0;
};

struct Piece {
  const std::byte* data = nullptr;  // In host memory, which one of the last two keeps.
  std::size_t bytes = 0;
  Value value;
  std::unique_ptr<DeviceRun> download;
};

class Source {
 public:
  explicit Source(Bundle bundle) : cursor_(std::move(bundle)) {}

  bool done() const { return cursor_.done() && ahead_.empty(); }
  // Nothing if it is still on its way from the device.
  Result<std::optional<Piece>> Next(const Bell& bell);
  void Drop() { cursor_ = Cursor({}); }

 private:
  Cursor cursor_;
  std::deque<Piece> ahead_;
};

class Sink {
 public:
  explicit Sink(Bundle bundle) : cursor_(std::move(bundle)) {}

  bool Fits(std::size_t bytes) const { return bytes > 0 && bytes <= cursor_.left(); }
  // Where the link may put a piece that fits, or null.
  std::byte* place() const {
    return cursor_.value()->accelerator() == nullptr ? cursor_.data() : nullptr;
  }
  void Put(const std::byte* piece, std::size_t bytes, const Bell& bell);
  // The copies that have not ended.
  std::size_t Backlog();
  // Once all pieces have come and been copied.
  std::optional<Result<Bundle>> Finish();

 private:
  Cursor cursor_;
  std::deque<DeviceRun> uploads_;
  Status error_;
};

}  // namespace plait::rendezvous
