#include "session.h"

#include <unistd.h>

#include "interpreter.h"
#include "plait/mutex.h"

namespace plait::c10d_adapter {
namespace {

struct OpenSessions {
  static OpenSessions& Get() {
    static auto* const open = new OpenSessions;  // Backends may outlive static destructors.
    return *open;
  }

  internal::Mutex mutex;
  std::vector<std::weak_ptr<Session>> sessions PLAIT_GUARDED_BY(mutex);
};

// Waiting for both, and cancelling them.
class Both final : public Producer {
 public:
  // The outcome is that of `second`.
  static Future<> Of(const Future<>& first, const Future<>& second) {
    const auto both = std::make_shared<Both>(first, second);
    const Future<> future = both->promise_.emplace(both).future();
    second.OnReady([both](const Status& outcome) {
      both->first_.OnReady(
          [both, outcome](const Status& /*own*/) { both->promise_->Set(outcome); });
    });
    return future;
  }

  Both(Future<> first, Future<> second) : first_(std::move(first)), second_(std::move(second)) {}

  void Help(std::uint64_t /*ticket*/, TimePoint /*until*/) override {}
  void Cancel(std::uint64_t /*ticket*/) override { (second_.ready() ? first_ : second_).Cancel(); }
  void ExpireAfter(std::uint64_t /*ticket*/, Duration timeout) override {
    second_.ExpireAfter(timeout);
  }

 private:
  const Future<> first_;
  const Future<> second_;
  std::optional<Promise<>> promise_;
};

}  // namespace

Session::Session(Group group, std::string alias, std::function<void()> on_failure)
    : group_(std::move(group)),
      alias_(std::move(alias)),
      on_failure_(std::move(on_failure)),
      pid_(getpid()) {}

std::shared_ptr<Session> Session::Open(Group group, std::string alias,
                                       std::function<void()> on_failure) {
  auto session =
      std::make_shared<Session>(std::move(group), std::move(alias), std::move(on_failure));
  OpenSessions& open = OpenSessions::Get();
  const internal::MutexLock lock(open.mutex);
  if (open.sessions.size() == open.sessions.capacity()) {
    std::erase_if(open.sessions, [](const auto& other) { return other.expired(); });
    open.sessions.reserve(2 * open.sessions.size());
  }
  open.sessions.push_back(session);
  return session;
}

std::vector<std::shared_ptr<Session>> Session::All() {
  std::vector<std::shared_ptr<Session>> all;
  const internal::MutexLock lock(OpenSessions::Get().mutex);
  for (const std::weak_ptr<Session>& weak : OpenSessions::Get().sessions) {
    if (auto session = weak.lock()) all.push_back(std::move(session));
  }
  return all;
}

void Session::CloseAll(const std::string& reason, const Session* except) {
  for (const std::shared_ptr<Session>& session : All()) {
    if (session.get() != except) session->Close(reason);
  }
}

Future<> Session::NoteInFlight(const Future<>& call) {
  const std::optional<Future<>> earlier = sparse_in_flight();
  const Future<> in_order = earlier ? Both::Of(*earlier, call) : call;
  const internal::MutexLock lock(mutex_);
  latest_ = in_order;
  return in_order;
}

Future<> Session::NoteSparse(const Future<>& call) {
  const Future<> in_order = NoteInFlight(call);
  const internal::MutexLock lock(mutex_);
  latest_sparse_ = in_order;
  return in_order;
}

std::optional<Future<>> Session::sparse_in_flight() {
  if (sparse_calls_.load(std::memory_order_relaxed) == 0) return std::nullopt;
  const internal::MutexLock lock(mutex_);
  return latest_sparse_ && !latest_sparse_->ready() ? latest_sparse_ : std::nullopt;
}

std::optional<Future<>> Session::latest() {
  const internal::MutexLock lock(mutex_);
  return latest_;
}

void Session::NoteAwaited(const Future<>& transfer) {
  const internal::MutexLock lock(mutex_);
  if (transfers_.size() == transfers_.capacity()) {
    std::erase_if(transfers_, [](const Future<>& it) { return it.ready(); });
    transfers_.reserve(2 * transfers_.size());
  }
  transfers_.push_back(transfer);
}

std::vector<Future<>> Session::awaited() {
  const internal::MutexLock lock(mutex_);
  std::vector<Future<>> all = transfers_;
  if (latest_) all.push_back(*latest_);
  return all;
}

void Session::NoteFailure() {
  const python::WithoutGil released;
  if (!group_.failure().ok() && !failed_.exchange(true)) on_failure_();
}

void Session::Close(const std::string& reason, bool orderly) {
  if (getpid() != pid_) return;
  // The library's threads may need the GIL, for a callback or to drop a tensor.
  const python::WithoutGil released;
  const std::optional<Future<>> last = reason.empty() || orderly ? latest() : std::nullopt;
  const bool interrupted =
      last && python::Await(*last, std::chrono::seconds(60)) == python::Waited::kInterrupted;
  // As with Gloo, the caller may hold a lock that a callback wants.
  group_.CloseAheadOfCallbacks(interrupted ? "it was interrupted" : reason,
                               orderly && !interrupted);
}

}  // namespace plait::c10d_adapter
