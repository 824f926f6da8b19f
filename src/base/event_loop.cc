#include "base/event_loop.h"

#include <fmt/core.h>
#include <pthread.h>
#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <system_error>

namespace plait {

Result<std::thread> StartThread(const char* name, std::function<void()> body) {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  Result<std::thread> thread = [&]() -> Result<std::thread> {
    try {
      return std::thread([name, body = std::move(body)] {
        pthread_setname_np(pthread_self(), name);
        body();
      });
    } catch (const std::system_error& error) {
      return Status(Code::kResourceExhausted,
                    fmt::format("cannot start the thread {}: {}", name, error.what()));
    }
  }();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

Result<std::unique_ptr<EventLoop>> EventLoop::Create() {
  Result<Fd> epoll =
      Fd::Open("cannot create an epoll", [] { return epoll_create1(EPOLL_CLOEXEC); });
  if (!epoll.ok()) return epoll.status();
  Result<Doorbell> doorbell = Doorbell::Create();
  if (!doorbell.ok()) return doorbell.status();
  return std::make_unique<EventLoop>(*std::move(epoll), *std::move(doorbell));
}

EventLoop::EventLoop(Fd epoll, Doorbell doorbell)
    : epoll_(std::move(epoll)), doorbell_(std::move(doorbell)) {
  Watch(doorbell_.fd(), false, [this] {
    doorbell_.Clear();
    std::vector<std::function<void()>> tasks;
    {
      const MutexLock lock(mutex_);
      tasks.swap(posted_);
    }
    for (const auto& task : tasks) task();
  });
}

EventLoop::~EventLoop() { Stop(); }

void EventLoop::Post(std::function<void()> task) {
  const MutexLock lock(mutex_);
  posted_.push_back(std::move(task));
  doorbell_.Ring();
}

void EventLoop::Run(const std::function<void()>& task) {
  const auto ran = std::make_shared<Promise<>>();
  const Future<> future = ran->future();
  Post([&task, ran] {
    task();
    ran->Set({});
  });
  future.WaitFor(Duration::max());
}

void EventLoop::Watch(int fd, bool writable, std::function<void()> ready) {
  epoll_event event{.events = EPOLLIN | (writable ? EPOLLOUT : 0U), .data = {.fd = fd}};
  const bool added = watches_.insert_or_assign(fd, std::move(ready)).second;
  epoll_ctl(epoll_.get(), added ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, &event);
}

void EventLoop::Unwatch(int fd) {
  if (watches_.erase(fd) > 0) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

void EventLoop::RunOnce(Duration timeout) {
  timeout = std::min(timeout, timers_.next_due() - Now());
  timeout = std::clamp<Duration>(timeout, Duration::zero(), std::chrono::hours(1));
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();

  std::array<epoll_event, 64> events{};
  const int count =
      epoll_wait(epoll_.get(), events.data(), events.size(), static_cast<int>(milliseconds));
  for (int i = 0; i < count; ++i) {
    const auto watch = watches_.find(events[i].data.fd);
    if (watch == watches_.end()) continue;
    const std::function<void()> ready = watch->second;  // It may replace or remove itself.
    ready();
  }
  timers_.RunDue(Now());
}

Status EventLoop::Start(const char* thread_name) {
  Result<std::thread> thread = StartThread(thread_name, [this] {
    while (!stopping_) RunOnce(Duration::max());
  });
  if (!thread.ok()) return thread.status();
  thread_ = *std::move(thread);
  return {};
}

void EventLoop::Stop() {
  if (!thread_.joinable()) return;
  Post([this] { stopping_ = true; });
  thread_.join();
}

}  // namespace plait
