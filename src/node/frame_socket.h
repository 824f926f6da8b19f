// Control frames on a socket: a 32-bit length, then that many bytes.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "transport/network.h"

namespace plait {

// Lives on the socket's scheduler. Either callback may destroy it.
class FrameSocket {
 public:
  static constexpr std::size_t kLongestFrame = 1 << 20;

  using OnFrame = std::function<void(std::string_view)>;
  using OnClosed = std::function<void(const Status&)>;

  FrameSocket(std::unique_ptr<Socket> socket, OnFrame on_frame, OnClosed on_closed);

  // Never calls back. A failure shows when reading does, after all that the other side sent.
  void Send(std::string_view frame) {
    Queue(frame);
    Write();
  }
  // The same in two steps, so that many frames can share a system call.
  void Queue(std::string_view frame);
  void Write();

 private:
  void Read();
  void Fail(const Status& why);

  std::unique_ptr<Socket> socket_;
  std::shared_ptr<const OnFrame> on_frame_;  // Shared with Read, which so sees the frames go.
  OnClosed on_closed_;
  std::string unsent_;
  std::string received_;
  bool watching_writes_ = false;
};

}  // namespace plait
