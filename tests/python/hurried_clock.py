"""A clock that a test moves forward, so that a wait of a minute takes a moment.

A preloaded library adds a number from a file to C++'s steady clock. Python's clock is untouched.
"""

import functools
import mmap
import os
import tempfile
import time
from pathlib import Path

from jobs import PATIENCE, run

# Every timed wait wakes after a millisecond, and its caller then reads the clock again.
SOURCE = """
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#define NEXT(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

static const auto* lead = static_cast<volatile long*>(
    mmap(nullptr, 8, PROT_READ, MAP_SHARED, open(getenv("CLOCK_LEAD"), O_RDONLY | O_CLOEXEC), 0));
static const auto next_wait = NEXT(pthread_cond_clockwait);

static long Now() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

long SteadyNow() asm("_ZNSt6chrono3_V212steady_clock3nowEv");
long SteadyNow() { return Now() + *lead; }

int epoll_wait(int fd, epoll_event* events, int count, int timeout) {
  return epoll_pwait(fd, events, count, timeout > 0 ? 1 : timeout, nullptr);
}

int ppoll(pollfd* fds, nfds_t count, const timespec* timeout, const sigset_t*) {
  return poll(fds, count, !timeout ? -1 : timeout->tv_sec || timeout->tv_nsec);
}

int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t,
                           const timespec*) {
  const long soon = Now() + 1000000;
  const timespec until = {soon / 1000000000, soon % 1000000000};
  return next_wait(condition, mutex, CLOCK_MONOTONIC, &until);
}
"""

_built = tempfile.TemporaryDirectory()


@functools.cache
def _library():
    library = Path(_built.name, "clock.so")
    outcome = run("c++", "-xc++", "-", "-shared", "-fPIC", "-o", library, input=SOURCE)
    assert outcome.code == 0, outcome.err
    return library


class Clock:
    """Processes with `env` follow it. Inside one of them, `Clock()` is that same clock."""

    def __init__(self, folder=None):
        path = folder / "lead" if folder else Path(os.environ["CLOCK_LEAD"])
        if folder:
            path.write_bytes(bytes(8))
            self.env = {"LD_PRELOAD": str(_library()), "CLOCK_LEAD": str(path)}
        with path.open("r+b") as file:
            self._lead = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")

    def now(self):
        return time.monotonic() + self._lead[0] / 1e9

    def skip(self, seconds):
        self._lead[0] += int(seconds * 1e9)

    def expect(self, condition, seconds, since, overshoot=False):
        """Hurries until the condition holds, which must be at least `seconds` after `since`.

        Without `overshoot` it stops hurrying at that time, so that the next wait is left whole.
        """
        give_up = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < give_up, "the event never came"
            if overshoot or self.now() - since < seconds:
                self.skip(seconds / 50)
            time.sleep(0.002)
        assert self.now() - since >= seconds
