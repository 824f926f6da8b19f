#include "output_relay.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>

namespace plait::cli {
namespace {

constexpr std::size_t kLongestHeldLine = 1 << 20;

bool WriteAll(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno == EAGAIN) {
      pollfd watch = {fd, POLLOUT, 0};
      poll(&watch, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool OutputRelay::Pump() {
  if (!pipe_) return false;
  std::array<char, 1 << 16> buffer;  // NOLINT(*-member-init): read fills it.
  const ssize_t bytes = read(pipe_.get(), buffer.data(), buffer.size());
  if (bytes == 0) pipe_ = {};
  if (bytes <= 0) return false;
  pending_.append(buffer.data(), static_cast<std::size_t>(bytes));
  Emit(pending_.size() > kLongestHeldLine);
  return true;
}

void OutputRelay::Drain() {
  // A pipe holds at most a megabyte; anything more is from a process that is still writing.
  for (int reads = 0; reads < 32 && Pump(); ++reads) {
  }
  if (!pending_.empty() || mid_line_) pending_ += '\n';
  Emit(true);
}

// A carriage return ends a line too, so that progress bars move.
void OutputRelay::Emit(bool unfinished_too) {
  std::string text;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    std::size_t end = rest.find_first_of("\r\n");
    if (end == std::string_view::npos && !unfinished_too) break;
    if (end != std::string_view::npos && rest.substr(end, 2) == "\r\n") ++end;
    const std::string_view line = rest.substr(0, end == std::string_view::npos ? end : end + 1);
    if (!mid_line_ && line != "\r") text += prefix_;
    text += line;
    mid_line_ = end == std::string_view::npos;
    rest.remove_prefix(line.size());
  }
  pending_.erase(0, pending_.size() - rest.size());
  broken_ = broken_ || !WriteAll(destination_, text);
}

}  // namespace plait::cli
