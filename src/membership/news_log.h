// The frames that an overlay has passed on, for telling a new neighbour what it may have missed.
#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace plait {

// It keeps all lasting frames, and the others for as long as they can still be on their way.
class NewsLog {
 public:
  explicit NewsLog(int ranks) : most_recent_(256 + 4 * static_cast<std::size_t>(ranks)) {}

  void Add(std::string_view frame, bool lasting) {
    recent_.push_back({std::string(frame), lasting});
    if (recent_.size() <= most_recent_) return;
    if (recent_.front().lasting) old_.push_back(std::move(recent_.front().frame));
    recent_.pop_front();
  }

  // In the order of their adding.
  template <typename Visit>
  void Replay(Visit visit) const {
    for (const std::string& frame : old_) visit(frame);
    for (const Entry& entry : recent_) visit(entry.frame);
  }

 private:
  struct Entry {
    std::string frame;
    bool lasting;
  };

  const std::size_t most_recent_;
  std::vector<std::string> old_;
  std::deque<Entry> recent_;
};

}  // namespace plait
