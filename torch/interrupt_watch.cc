#include "interrupt_watch.h"

#include <semaphore.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "session.h"

namespace plait::c10d_adapter {
namespace {

sem_t interrupts;
void (*python_handler)(int) = nullptr;

void OnInterrupt(int number) {
  sem_post(&interrupts);
  python_handler(number);
}

void AbortWhatOutlastsInterrupts() {
  pthread_setname_np(pthread_self(), "plait-interrupt");
  while (true) {
    if (sem_wait(&interrupts) != 0) continue;
    std::vector<std::pair<std::weak_ptr<Session>, Future<>>> in_flight;
    for (const std::shared_ptr<Session>& session : Session::All()) {
      for (const Future<>& call : session->awaited()) in_flight.emplace_back(session, call);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    for (const auto& [weak, call] : in_flight) {
      const auto session = call.ready() ? nullptr : weak.lock();
      if (session) session->group().Abort("it was interrupted");
    }
  }
}

}  // namespace

void WatchForInterrupts() {
  static int watching_process = 0;
  if (std::exchange(watching_process, getpid()) != getpid()) {
    sem_init(&interrupts, 0, 0);
    // The signal must go on reaching the main thread, whose system calls it interrupts.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread(AbortWhatOutlastsInterrupts).detach();
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }
  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) != 0 || handler == OnInterrupt || handler == SIG_DFL ||
      handler == SIG_IGN) {
    return;
  }
  python_handler = handler;
  action.sa_handler = OnInterrupt;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace plait::c10d_adapter
