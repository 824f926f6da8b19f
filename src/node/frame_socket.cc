#include "node/frame_socket.h"

#include <fmt/core.h>

#include "base/wire.h"

namespace plait {

FrameSocket::FrameSocket(std::unique_ptr<Socket> socket, OnFrame on_frame, OnClosed on_closed)
    : socket_(std::move(socket)),
      on_frame_(std::make_shared<OnFrame>(std::move(on_frame))),
      on_closed_(std::move(on_closed)) {
  socket_->Watch(false, [this] { Read(); });
}

void FrameSocket::Queue(std::string_view frame) {
  unsent_ += WireWriter().PutString(frame).bytes();
}

void FrameSocket::Write() {
  if (!on_closed_ || unsent_.empty()) return;
  const iovec part = Part(unsent_.data(), unsent_.size());
  const Result<std::size_t> written = socket_->Write({&part, 1});
  unsent_.erase(0, written.ok() ? *written : unsent_.size());
  if (watching_writes_ == !unsent_.empty()) return;
  watching_writes_ = !unsent_.empty();
  socket_->Watch(watching_writes_, [this] {
    Write();
    Read();
  });
}

void FrameSocket::Read() {
  char buffer[16384];
  const iovec part = Part(buffer, sizeof buffer);
  const Result<std::size_t> read = socket_->Read({&part, 1});
  if (!read.ok()) return Fail(read.status());
  received_.append(buffer, *read);

  const std::shared_ptr<const OnFrame> on_frame = on_frame_;
  constexpr std::size_t kPrefix = sizeof(std::uint32_t);
  std::size_t at = 0;
  while (received_.size() >= at + kPrefix) {
    const auto size = WireReader(std::string_view(received_).substr(at)).Get<std::uint32_t>();
    if (size > kLongestFrame) {
      return Fail({Code::kInternal, fmt::format("the other side announced {} bytes", size)});
    }
    if (received_.size() < at + kPrefix + size) break;
    const std::string frame = received_.substr(at + kPrefix, size);
    at += kPrefix + size;
    (*on_frame)(frame);
    if (on_frame.use_count() == 1) return;
  }
  received_.erase(0, at);
}

void FrameSocket::Fail(const Status& why) {
  socket_->Unwatch();
  std::exchange(on_closed_, nullptr)(why);
}

}  // namespace plait
