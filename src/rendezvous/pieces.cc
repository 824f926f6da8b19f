#include "rendezvous/pieces.h"

#include <cstring>

#include "base/try.h"

namespace plait::rendezvous {
namespace {

constexpr std::size_t kPiece = 256 << 10;
constexpr std::size_t kDownloadsAhead = 8;
constexpr std::size_t kTrack = DeviceRun::kWholeCall;

void Submit(DeviceRun& copy, const Value& value) {
  copy.Keep(std::make_shared<Value>(value));
  copy.Submit(kTrack);
}

bool Ended(DeviceRun& copy) { return copy.Ended(kTrack) > 0 || !copy.error().ok(); }

}  // namespace

void Cursor::Skip(std::size_t bytes) {
  for (offset_ += bytes; !done() && (!value() || left() == 0); ++index_) offset_ = 0;
}

Result<std::optional<Piece>> Source::Next(const Bell& bell) {
  while (!cursor_.done() && ahead_.size() < kDownloadsAhead) {
    const Value& value = cursor_.value();
    Piece& piece = ahead_.emplace_back(Piece{cursor_.data(), std::min(kPiece, cursor_.left())});
    if (value->accelerator() == nullptr) {
      piece.value = value;
    } else {
      piece.download = std::make_unique<DeviceRun>(*value->accelerator(), bell);
      piece.download->Download(piece.data, piece.bytes);
      Submit(*piece.download, value);
    }
    cursor_.Skip(piece.bytes);
  }
  std::optional<Piece> next;
  if (ahead_.empty()) return next;
  if (DeviceRun* download = ahead_.front().download.get()) {
    if (!Ended(*download)) return next;
    PLAIT_RETURN_IF_ERROR(download->error());
    ahead_.front().data = download->Payload(kTrack, 0);
  }
  next = std::move(ahead_.front());
  ahead_.pop_front();
  return next;
}

void Sink::Put(const std::byte* piece, std::size_t bytes, const Bell& bell) {
  const Value& value = cursor_.value();
  if (value->accelerator() == nullptr) {
    if (piece != cursor_.data()) std::memcpy(cursor_.data(), piece, bytes);
  } else if (error_.ok()) {
    uploads_.emplace_back(*value->accelerator(), bell).Upload(piece, bytes, cursor_.data());
    Submit(uploads_.back(), value);
  }
  cursor_.Skip(bytes);
}

std::size_t Sink::Backlog() {
  for (; !uploads_.empty() && Ended(uploads_.front()); uploads_.pop_front()) {
    if (error_.ok()) error_ = uploads_.front().error();
  }
  return uploads_.size();
}

std::optional<Result<Bundle>> Sink::Finish() {
  if (!cursor_.done() || Backlog() > 0) return std::nullopt;
  return error_.ok() ? Result(cursor_.Take()) : Result<Bundle>(error_);
}

}  // namespace plait::rendezvous
