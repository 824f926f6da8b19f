#include "session.h"

#include <unistd.h>

#include <vector>

#include "interpreter.h"

namespace plait::c10d_adapter {
namespace {

struct OpenSessions {
  static OpenSessions& Get() {
    static auto* const open = new OpenSessions;  // Backends may outlive static destructors.
    return *open;
  }

  std::mutex mutex;  // Guards sessions.
  std::vector<std::weak_ptr<Session>> sessions;
};

}  // namespace

Session::Session(Group group, std::string alias)
    : group_(std::move(group)), alias_(std::move(alias)), pid_(getpid()) {}

std::shared_ptr<Session> Session::Open(Group group, std::string alias) {
  auto session = std::make_shared<Session>(std::move(group), std::move(alias));
  OpenSessions& open = OpenSessions::Get();
  const std::lock_guard lock(open.mutex);
  std::erase_if(open.sessions, [](const auto& other) { return other.expired(); });
  open.sessions.push_back(session);
  return session;
}

void Session::CloseAll(const std::string& reason) {
  std::unique_lock lock(OpenSessions::Get().mutex);
  const auto sessions = std::exchange(OpenSessions::Get().sessions, {});
  lock.unlock();
  for (const std::weak_ptr<Session>& weak : sessions) {
    if (const auto session = weak.lock()) session->Close(reason);
  }
}

void Session::NoteInFlight(const Future<>& latest) {
  const std::lock_guard lock(mutex_);
  latest_ = latest;
}

void Session::Close(const std::string& reason) {
  if (getpid() != pid_) return;
  // The progress thread may need the GIL to finish a callback.
  const python::WithoutGil released;
  std::unique_lock lock(mutex_);
  const std::optional<Future<>> latest = std::exchange(latest_, std::nullopt);
  lock.unlock();
  if (latest && reason.empty()) latest->WaitFor(std::chrono::seconds(60));
  group_.Close(reason);
}

}  // namespace plait::c10d_adapter
