#include "rendezvous/pieces.h"

#include <cstring>

#include "base/try.h"

namespace plait::rendezvous {
namespace {

constexpr std::size_t kPiece = 256 << 10;
constexpr std::size_t kDownloadsAhead = 8;

Future<> Copy(const Value& value, Accelerator::Stream stream, const command::Copy& copy,
              const std::shared_ptr<void>& pinned, const Bell& bell) {
  Future<> done =
      value->accelerator()->Run(stream, {{copy}, {pinned, std::make_shared<Value>(value)}});
  done.OnReady([bell](const Status& /*outcome*/) { bell(); });
  return done;
}

}  // namespace

void Cursor::Skip(std::size_t bytes) {
  for (offset_ += bytes; !done() && (!value() || left() == 0); ++index_) offset_ = 0;
}

Result<std::optional<Piece>> Source::Next(const Bell& bell) {
  while (!cursor_.done() && ahead_.size() < kDownloadsAhead) {
    const Value& value = cursor_.value();
    Piece piece = {cursor_.data(), std::min(kPiece, cursor_.left())};
    std::optional<Future<>> copy;
    if (value->accelerator() == nullptr) {
      piece.value = value;
    } else {
      PLAIT_TRY(piece.pinned, value->accelerator()->AllocatePinned(piece.bytes));
      auto* pinned = static_cast<std::byte*>(piece.pinned.get());
      copy = Copy(value, Accelerator::Stream::kDownload,
                  {pinned, std::exchange(piece.data, pinned), piece.bytes}, piece.pinned, bell);
    }
    cursor_.Skip(piece.bytes);
    ahead_.emplace_back(std::move(piece), std::move(copy));
  }
  std::optional<Piece> next;
  if (ahead_.empty()) return next;
  if (const std::optional<Future<>>& copy = ahead_.front().second) {
    if (!copy->ready()) return next;
    PLAIT_RETURN_IF_ERROR(copy->Wait());
  }
  next = std::move(ahead_.front().first);
  ahead_.pop_front();
  return next;
}

void Sink::Put(const std::byte* piece, std::size_t bytes, const Bell& bell) {
  const Value& value = cursor_.value();
  if (value->accelerator() == nullptr) {
    if (piece != cursor_.data()) std::memcpy(cursor_.data(), piece, bytes);
  } else if (error_.ok()) {
    const Result<std::shared_ptr<void>> pinned = value->accelerator()->AllocatePinned(bytes);
    if (error_ = pinned.status(); error_.ok()) {
      const auto* staged = static_cast<const std::byte*>(std::memcpy(pinned->get(), piece, bytes));
      copies_.push_back(Copy(value, Accelerator::Stream::kUpload, {cursor_.data(), staged, bytes},
                             *pinned, bell));
    }
  }
  cursor_.Skip(bytes);
}

std::size_t Sink::Backlog() {
  for (; !copies_.empty() && copies_.front().ready(); copies_.pop_front()) {
    if (error_.ok()) error_ = copies_.front().Wait();
  }
  return copies_.size();
}

std::optional<Result<Bundle>> Sink::Finish() {
  if (!cursor_.done() || Backlog() > 0) return std::nullopt;
  return error_.ok() ? Result(cursor_.Take()) : Result<Bundle>(error_);
}

}  // namespace plait::rendezvous
