#include "launch.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "base/clock.h"
#include "base/random.h"
#include "bootstrap/launcher_report.h"
#include "output_relay.h"
#include "processes.h"
#include "transport/socket_address.h"

namespace plait::cli {
namespace {

// After a failure the other ranks get this long to report it and end by themselves.
constexpr Duration kTimeToNotice = std::chrono::seconds(5);
constexpr Duration kTimeToStop = std::chrono::seconds(5);
constexpr Duration kTimeToSave = std::chrono::seconds(30);
constexpr int kCannotRun = 127;

struct Rank {
  bool failed() const { return !running && status != 0; }
  int exit_code() const {
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  }

  pid_t pid = 0;
  bool running = true;
  int status = 0;
  int end_order = 0;
  bool blames_another = false;
  bool stopped_by_launcher = false;
};

void Say(std::string_view line) {
  std::fputs(fmt::format("plait run: {}\n", line).c_str(), stderr);
}

Result<Fd> BoundSocket(const std::string& address, int type) {
  const Result<SocketAddress> own = SocketAddress::Parse(address);
  if (!own.ok()) return own.status();
  Result<Fd> fd = Fd::Open("cannot create a socket", [&] {
    return socket(own->family(), type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  });
  if (!fd.ok()) return fd;
  const int on = 1;
  setsockopt(fd->get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(fd->get(), own->raw(), own->size) != 0) return SystemError("cannot bind " + address);
  return fd;
}

Result<Fd> CatchSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP}) {
    sigaddset(&signals, number);
  }
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // Unless under nohup.
  std::signal(SIGCHLD, SIG_DFL);
  std::signal(SIGPIPE, SIG_IGN);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  return Fd::Open("cannot catch signals",
                  [&] { return signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK); });
}

Status Keep(Result<Fd> opened, Fd& fd) {
  if (!opened.ok()) return opened.status();
  fd = *std::move(opened);
  return {};
}

class Job {
 public:
  Job(const LaunchOptions& options, Processes processes)
      : options_(options), processes_(std::move(processes)) {}

  Status Start() {
    const std::string report_name = "plait-run-" + Hex(SystemRandom().Bytes(12));
    PLAIT_RETURN_IF_ERROR(Keep(CatchSignals(), signals_));
    PLAIT_RETURN_IF_ERROR(Keep(BoundSocket("unix:" + report_name, SOCK_DGRAM), reports_));
    // Bound but not listening, the port stays this job's, and PyTorch's store can still take it.
    PLAIT_RETURN_IF_ERROR(Keep(BoundSocket("tcp:127.0.0.1:0", SOCK_STREAM), port_));
    SocketAddress bound;
    getsockname(port_.get(), bound.raw(), &bound.size);
    const std::string address = bound.ToString();

    // These three give way to the user's own.
    setenv("PLAIT_TOKEN", Hex(SystemRandom().Bytes(32)).c_str(), 0);
    setenv("PYTHONUNBUFFERED", "1", 0);
    if (options_.ranks > 1) setenv("OMP_NUM_THREADS", "1", 0);
    unsetenv("TORCHELASTIC_USE_AGENT_STORE");
    const std::string size = std::to_string(options_.ranks);
    for (int rank = 0; rank < options_.ranks; ++rank) {
      const std::string number = std::to_string(rank);
      Result<Child> child =
          processes_.Spawn(options_.command,
                           {{"RANK", number},
                            {"LOCAL_RANK", number},
                            {"WORLD_SIZE", size},
                            {"LOCAL_WORLD_SIZE", size},
                            {"GROUP_RANK", "0"},
                            {"MASTER_ADDR", "127.0.0.1"},
                            {"MASTER_PORT", address.substr(address.rfind(':') + 1)},
                            {kReportVariable, fmt::format("{} {}", report_name, rank)}},
                           rank == 0);
      if (!child.ok()) return child.status();
      const std::string prefix = options_.prefix_output ? fmt::format("[rank {}] ", rank) : "";
      ranks_.push_back({.pid = child->pid});
      relays_.emplace_back(std::move(child->out), STDOUT_FILENO, prefix);
      relays_.emplace_back(std::move(child->err), STDERR_FILENO, prefix);
    }
    return {};
  }

  int Supervise() {
    while (ended_ < options_.ranks) {
      std::vector<pollfd> watches = {{signals_.get(), POLLIN, 0}, {reports_.get(), POLLIN, 0}};
      for (const OutputRelay& relay : relays_) watches.push_back({relay.fd(), POLLIN, 0});
      const timespec timeout = ToTimespec(next_step_at_ - SystemClock().Now());
      ppoll(watches.data(), watches.size(), next_step_at_ == kNever ? nullptr : &timeout, nullptr);
      for (std::size_t i = 0; i < relays_.size(); ++i) {
        if (watches[i + 2].revents != 0) relays_[i].Pump();
        if (relays_[i].broken() && !stopping_) Stop(SIGTERM);
      }
      TakeSignals();
      TakeReports();
      if (SystemClock().Now() >= next_step_at_) Stop(stopping_ ? SIGKILL : SIGTERM);
    }
    Processes::KillAll();
    for (OutputRelay& relay : relays_) relay.Drain();
    return Conclude();
  }

 private:
  void Send(int signal) const {
    for (const Rank& rank : ranks_) {
      if (rank.running) kill(-rank.pid, signal);
    }
  }

  void Stop(int signal) {
    for (Rank& rank : ranks_) rank.stopped_by_launcher |= rank.running;
    Send(signal);
    Send(SIGCONT);
    stopping_ = true;
    next_step_at_ = SystemClock().Now() + kTimeToStop;
  }

  void TakeSignals() {
    for (signalfd_siginfo info = {}; read(signals_.get(), &info, sizeof info) == sizeof info;) {
      const auto signal = static_cast<int>(info.ssi_signo);
      if (signal == SIGCHLD) {
        Reap();
      } else if (signal == SIGUSR1 || signal == SIGUSR2) {
        Send(signal);
      } else if (signal == SIGTSTP) {
        Send(SIGSTOP);
        raise(SIGSTOP);
        Send(SIGCONT);
      } else {
        // Ranks may want to save their state, so only a second signal cuts that short.
        Stop(stopping_ ? SIGKILL : signal);
        next_step_at_ = SystemClock().Now() + kTimeToSave;
      }
    }
  }

  void Reap() {
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto rank =
          std::ranges::find_if(ranks_, [&](auto& r) { return r.running && r.pid == pid; });
      if (rank == ranks_.end()) continue;
      processes_.Forget(pid);
      rank->running = false;
      rank->status = status;
      rank->end_order = ended_++;
      if (rank->failed() && !options_.keep_going && next_step_at_ == kNever) {
        next_step_at_ = SystemClock().Now() + kTimeToNotice;
      }
    }
  }

  void TakeReports() {
    for (char text[16] = {}; read(reports_.get(), text, sizeof text - 1) > 0;) {
      const auto rank = static_cast<std::size_t>(std::strtoul(text, nullptr, 10));
      if (rank < ranks_.size()) ranks_[rank].blames_another = true;
      std::ranges::fill(text, '\0');
    }
  }

  int Conclude() const {
    const auto first = std::ranges::min_element(ranks_, {}, [](const Rank& rank) {
      return std::tuple(!rank.failed(), rank.stopped_by_launcher, rank.blames_another,
                        rank.end_order);
    });
    if (!first->failed()) return 0;
    const std::string fate =
        WIFSIGNALED(first->status)
            ? fmt::format("was ended by signal {} ({})", WTERMSIG(first->status),
                          strsignal(WTERMSIG(first->status)))
            : fmt::format("exited with code {}", first->exit_code());
    const auto others = std::ranges::count_if(ranks_, &Rank::failed) - 1;
    Say(fmt::format(
        "rank {} (pid {}) {}{}", first - ranks_.begin(), first->pid, fate,
        others == 0 ? "" : fmt::format("; {} more failed or were stopped after it", others)));
    return first->exit_code();
  }

  const LaunchOptions& options_;
  Processes processes_;
  Fd signals_;
  Fd reports_;
  Fd port_;
  std::vector<Rank> ranks_;
  std::vector<OutputRelay> relays_;
  int ended_ = 0;
  bool stopping_ = false;
  TimePoint next_step_at_ = kNever;  // Of stopping the ranks.
};

}  // namespace

int Launch(const LaunchOptions& options) {
  Result<Processes> processes = Processes::Create();
  Status status = processes.status();
  if (status.ok()) {
    Job job(options, *std::move(processes));
    status = job.Start();
    if (status.ok()) return job.Supervise();
    Processes::KillAll();
  }
  Say(status.message());
  return kCannotRun;
}

}  // namespace plait::cli
