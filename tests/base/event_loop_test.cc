#include "base/event_loop.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "status_matchers.h"

namespace plait {
namespace {

using std::chrono::milliseconds;

TEST(EventLoop, RunsTimersInOrderExceptCancelledOnes) {
  const std::unique_ptr<EventLoop> loop = *EventLoop::Create();
  std::string order;
  loop->After(milliseconds(1), [&] { order += 'a'; });
  Timer stopped(*loop);
  stopped.Start(milliseconds(2), [&] { order += 'x'; });
  loop->After(milliseconds(3), [&] { order += 'b'; });
  stopped.Stop();
  while (!order.ends_with('b')) loop->RunOnce(Duration::max());
  EXPECT_EQ(order, "ab");
}

TEST(EventLoop, RunsAllThatWasPostedBeforeItStops) {
  const std::unique_ptr<EventLoop> loop = *EventLoop::Create();
  ASSERT_OK(loop->Start("plait-test"));
  int next = 0;
  for (int i = 0; i < 1000; ++i) loop->Post([&, i] { EXPECT_EQ(next++, i); });
  loop->Stop();
  EXPECT_EQ(next, 1000);
}

TEST(Fd, IsClosedInAForkedChildAndOnlyThere) {
  const Doorbell doorbell = *Doorbell::Create();
  const pid_t child = fork();
  if (child == 0) _exit(fcntl(doorbell.fd(), F_GETFD) < 0 && fork_depth == 1 ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_GE(fcntl(doorbell.fd(), F_GETFD), 0);
}

}  // namespace
}  // namespace plait
