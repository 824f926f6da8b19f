#include "joining.h"

#include <sstream>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "errors.h"
#include "interpreter.h"
#include "work.h"

namespace plait::c10d_adapter {
namespace {

// A store outlives its groups and their processes, so each start-up meets in a room of its own.
// Every rank draws a ticket. Rank 0 names the room after its own, and while it waits it calls out
// that name with the latest ticket. A call that covers a rank's ticket was made after that rank had
// come, and so is nothing that an earlier life has left.
class Meeting final : public Store {
 public:
  Meeting(c10::intrusive_ptr<c10d::Store> lobby, bool leads)
      : lobby_(std::move(lobby)), leads_(leads) {}

  Status Set(const std::string& key, const std::string& value) override {
    unposted_.emplace_back(key, value);
    try {
      if (Enter() && leads_) Call();
      return {};
    } catch (const std::exception& error) {
      return Failure(error);
    }
  }

  Result<std::optional<std::string>> Get(const std::string& key) override {
    try {
      if (!Enter()) return std::optional<std::string>();
      // This comes first, since rank 0 may also have gone on because nothing is missing any more.
      const bool deserted = !leads_ && key != kFailure && Listen().room != room_number_;
      if (room_->check({key})) return std::optional(room_->get_to_str(key));
      if (deserted && !room_->check({kFailure}))
        return Status(Code::kPeerFailed, "rank 0 has begun another start-up", {0});
      if (leads_) Call();
      return std::optional<std::string>();
    } catch (const std::exception& error) {
      return Failure(error);
    }
  }

 private:
  static constexpr const char* kTickets = "tickets";
  static constexpr const char* kCall = "call";
  static constexpr const char* kFailure = "plait/failure";

  struct Heard {
    std::int64_t room = 0;
    std::int64_t latest = 0;
  };

  // Python tries again at the words "before rank 0 came".
  Status Failure(const std::exception& error) const {
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    return {Code::kUnavailable,
            c10::str("PyTorch's store, which rank 0 or the launcher keeps, failed",
                     room_ || leads_ ? ": " : " before rank 0 came: ",
                     own != nullptr ? own->what_without_backtrace() : error.what())};
  }

  Heard Listen() const {
    Heard call;
    if (room_ || lobby_->check({kCall}))
      std::istringstream(lobby_->get_to_str(kCall)) >> call.room >> call.latest;
    return call;
  }

  // Returns whether this rank is in the room, with all its entries.
  bool Enter() {
    if (ticket_ == 0) ticket_ = lobby_->add(kTickets, 1);
    if (!room_) {
      const Heard call = leads_ ? Heard{ticket_, ticket_} : Listen();
      if (call.latest < ticket_) return false;
      auto room = c10::make_intrusive<c10d::PrefixStore>(std::to_string(call.room), lobby_);
      // This rank has been there and failed, which rank 0 has yet to notice.
      if (!unposted_.empty() && room->check({unposted_[0].first, kFailure})) return false;
      room_ = std::move(room);
      room_number_ = call.room;
    }
    for (const auto& [key, value] : std::exchange(unposted_, {})) room_->set(key, value);
    return true;
  }

  void Call() {
    const std::int64_t latest = lobby_->add(kTickets, 0);
    if (std::exchange(called_, latest) != latest)
      lobby_->set(kCall, c10::str(ticket_, " ", latest));
  }

  const c10::intrusive_ptr<c10d::Store> lobby_;
  const bool leads_;
  std::int64_t ticket_ = 0;
  std::int64_t called_ = 0;
  std::int64_t room_number_ = 0;
  c10::intrusive_ptr<c10d::Store> room_;
  std::vector<std::pair<std::string, std::string>> unposted_;
};

}  // namespace

Group JoinThrough(const c10::intrusive_ptr<c10d::Store>& store, const std::string& label,
                  InitOptions options) {
  const python::WithoutGil released;
  options.store = std::make_shared<Meeting>(
      c10::make_intrusive<c10d::PrefixStore>("plait/" + label, store), options.rank == 0);
  c10::intrusive_ptr<c10d::Store> base = store;
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(base.get())) {
    base = prefixed->getUnderlyingNonPrefixStore();
  }
  if (const auto* tcp = dynamic_cast<c10d::TCPStore*>(base.get()))
    options.store_host = tcp->getHost();
  options.interrupted = python::Joining::GroupInterrupted;
  const python::Joining joining;
  const Result<Group> group = Init(options);
  ThrowIfFailed(group.status());
  return *group;
}

}  // namespace plait::c10d_adapter
