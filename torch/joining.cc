#include "joining.h"

#include <sstream>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "errors.h"
#include "interpreter.h"
#include "work.h"

namespace plait::c10d_adapter {
namespace {

// PyTorch's store as one that is empty for each start-up.
//
// A store outlives its groups and their processes, so each start-up meets in a room of its own.
// Every rank draws a ticket. Rank 0 names the room after its own, and while it waits it calls out
// that name with the latest ticket. A call that covers a rank's ticket was made after that rank had
// come, and so is nothing that an earlier life has left.
class StartUpStore final : public Store {
 public:
  StartUpStore(const c10::intrusive_ptr<c10d::Store>& store, const std::string& label, bool leads)
      : store_(store),
        lobby_(c10::make_intrusive<c10d::PrefixStore>("plait/" + label, store)),
        leads_(leads) {}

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
      if (key == kPreparingKey) return Find(*store_, key);  // Python sets it.
      if (!Enter()) return std::optional<std::string>();
      if (auto value = Find(*room_, key)) return value;
      if (!leads_ && key != kFailureKey && Listen().room != room_number_) {
        // Rank 0 may also have gone on because nothing is missing any more.
        if (auto value = Find(*room_, key)) return value;
        if (!room_->check({kFailureKey}))
          return Status(Code::kPeerFailed, "rank 0 has begun another start-up", {0});
      }
      if (leads_) Call();
      return std::optional<std::string>();
    } catch (const std::exception& error) {
      return Failure(error);
    }
  }

 private:
  static constexpr const char* kTickets = "tickets";
  static constexpr const char* kCall = "call";

  struct Heard {
    std::int64_t room = 0;
    std::int64_t latest = 0;
  };

  static std::optional<std::string> Find(c10d::Store& store, const std::string& key) {
    return store.check({key}) ? std::optional(store.get_to_str(key)) : std::nullopt;
  }

  // It blames rank 0 only if that has not come, and Python may then try again.
  Status Failure(const std::exception& error) const {
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    const bool early = !room_ && !leads_;
    return {Code::kUnavailable,
            c10::str("PyTorch's store, which rank 0 or the launcher keeps, failed",
                     early ? " before rank 0 came: " : ": ",
                     own != nullptr ? own->what_without_backtrace() : error.what()),
            early ? std::vector{0} : std::vector<int>()};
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
      if (!unposted_.empty() && room->check({unposted_[0].first, kFailureKey})) return false;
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

  const c10::intrusive_ptr<c10d::Store> store_;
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
  options.store = std::make_shared<StartUpStore>(store, label, options.rank == 0);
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
