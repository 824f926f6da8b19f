#include "launch.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <list>

#include "base/clock.h"
#include "base/random.h"
#include "bootstrap/launcher_report.h"
#include "node/settings.h"
#include "output_relay.h"
#include "processes.h"
#include "transport/socket_address.h"

namespace plait::cli {
namespace {

// After a failure the other ranks get this long to report it and end by themselves.
constexpr Duration kTimeToNotice = std::chrono::seconds(5);
constexpr Duration kTimeToStop = std::chrono::seconds(5);
constexpr Duration kTimeToSave = std::chrono::seconds(30);
constexpr Duration kLongestBackOff = std::chrono::seconds(30);
constexpr Duration kSoundLife = std::chrono::minutes(1);
constexpr int kCannotRun = 127;

struct Process {
  bool failed() const { return !running && status != 0; }
  int exit_code() const {
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  }
  std::string fate() const {
    if (!WIFSIGNALED(status)) return fmt::format("exited with code {}", exit_code());
    return fmt::format("was ended by signal {} ({})", WTERMSIG(status),
                       strsignal(WTERMSIG(status)));
  }

  pid_t pid = 0;
  TimePoint started = SystemClock().Now();
  bool running = true;
  int status = 0;
  int end_order = 0;
  bool blames_another = false;
  bool stopped_by_launcher = false;
};

struct Rank {
  Process member;                   // The last that was in the job.
  std::optional<Process> newcomer;  // Started in its place, and not yet admitted.
  int respawns = 0;
  int respawns_in_a_row = 0;
  TimePoint respawn_at = kNever;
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
    report_name_ = "plait-run-" + Hex(SystemRandom().Bytes(12));
    PLAIT_RETURN_IF_ERROR(Keep(CatchSignals(), signals_));
    PLAIT_RETURN_IF_ERROR(Keep(BoundSocket("unix:" + report_name_, SOCK_DGRAM), reports_));
    // Bound but not listening, the port stays this job's, and PyTorch's store can still take it.
    PLAIT_RETURN_IF_ERROR(Keep(BoundSocket("tcp:127.0.0.1:0", SOCK_STREAM), port_));
    SocketAddress bound;
    getsockname(port_.get(), bound.raw(), &bound.size);
    master_port_ = bound.port();

    // These three give way to the user's own.
    setenv("PLAIT_TOKEN", Hex(SystemRandom().Bytes(32)).c_str(), 0);
    setenv("PYTHONUNBUFFERED", "1", 0);
    if (options_.ranks > 1) setenv("OMP_NUM_THREADS", "1", 0);
    unsetenv("TORCHELASTIC_USE_AGENT_STORE");
    unsetenv(kRespawnedVariable);
    if (options_.respawn) setenv(kJoinVariable, JoinAddresses().c_str(), 1);
    for (int rank = 0; rank < options_.ranks; ++rank) {
      ranks_.emplace_back();
      PLAIT_RETURN_IF_ERROR(Spawn(rank, ranks_.back().member));
    }
    return {};
  }

  int Supervise() {
    while (std::ranges::any_of(ranks_, [](const Rank& rank) { return rank.member.running; })) {
      std::vector<pollfd> watches = {{signals_.get(), POLLIN, 0}, {reports_.get(), POLLIN, 0}};
      for (const OutputRelay& relay : relays_) watches.push_back({relay.fd(), POLLIN, 0});
      TimePoint next = next_step_at_;
      for (const Rank& rank : ranks_) next = std::min(next, rank.respawn_at);
      const timespec timeout = ToTimespec(next - SystemClock().Now());
      ppoll(watches.data(), watches.size(), next == kNever ? nullptr : &timeout, nullptr);
      for (std::size_t i = 2; OutputRelay & relay : relays_) {
        if (watches[i++].revents != 0) relay.Pump();
        if (relay.fd() < 0) relay.Drain();
        if (relay.broken() && !stopping_) Stop(SIGTERM);
      }
      relays_.remove_if([](const OutputRelay& relay) { return relay.fd() < 0; });
      TakeSignals();
      TakeReports();
      if (SystemClock().Now() >= next_step_at_) Stop(stopping_ ? SIGKILL : SIGTERM);
      Respawn();
    }
    Processes::KillAll();
    for (OutputRelay& relay : relays_) relay.Drain();
    return Conclude();
  }

 private:
  std::string JoinAddresses() const {
    std::string addresses;
    for (std::size_t i = 0; i < std::min<std::size_t>(options_.ranks, kMostJoinAddresses); ++i)
      addresses += fmt::format("{}unix:{}-{}", i == 0 ? "" : ",", report_name_, i);
    return addresses;
  }

  Status Spawn(int rank, Process& process) {
    const std::string number = std::to_string(rank);
    const std::string size = std::to_string(options_.ranks);
    std::map<std::string, std::string> variables = {
        {"RANK", number},
        {"LOCAL_RANK", number},
        {"WORLD_SIZE", size},
        {"LOCAL_WORLD_SIZE", size},
        {"GROUP_RANK", "0"},
        {"MASTER_ADDR", "127.0.0.1"},
        {"MASTER_PORT", std::to_string(master_port_)},
        {kReportVariable, fmt::format("{} {}", report_name_, rank)}};
    if (options_.respawn) variables[kRespawnedVariable] = std::to_string(ranks_[rank].respawns);
    Result<Child> child = processes_.Spawn(options_.command, variables, rank == 0);
    if (!child.ok()) return child.status();
    const std::string prefix = options_.prefix_output ? fmt::format("[rank {}] ", rank) : "";
    process = {.pid = child->pid};
    relays_.emplace_back(std::move(child->out), STDOUT_FILENO, prefix);
    relays_.emplace_back(std::move(child->err), STDERR_FILENO, prefix);
    return {};
  }

  void PlanRespawn(int number, const Process& failed) {
    Rank& rank = ranks_[number];
    const TimePoint now = SystemClock().Now();
    if (&failed == &rank.member && now - failed.started >= kSoundLife) rank.respawns_in_a_row = 0;
    const std::string news = fmt::format("rank {} (pid {}) {}", number, failed.pid, failed.fate());
    if (rank.respawns_in_a_row == options_.most_respawns) {
      return Say(fmt::format("{}, and stays away: it has reached the limit of --max-respawns {}",
                             news, options_.most_respawns));
    }
    const double delay = std::min(std::ldexp(options_.respawn_delay, rank.respawns_in_a_row++),
                                  std::max(options_.respawn_delay, Seconds(kLongestBackOff)));
    rank.respawn_at = now + std::chrono::ceil<Duration>(std::chrono::duration<double>(delay));
    Say(fmt::format("{}; starting it again in {:g} s", news, delay));
  }

  void Respawn() {
    for (int number = 0; number < options_.ranks; ++number) {
      Rank& rank = ranks_[number];
      if (SystemClock().Now() < rank.respawn_at) continue;
      rank.respawn_at = kNever;
      ++rank.respawns;
      if (const Status status = Spawn(number, rank.newcomer.emplace()); !status.ok()) {
        rank.newcomer.reset();
        Say(fmt::format("rank {} stays away: {}", number, status.message()));
      }
    }
  }

  void Send(int signal) const {
    for (const Rank& rank : ranks_) {
      if (rank.member.running) kill(-rank.member.pid, signal);
      if (rank.newcomer) kill(-rank.newcomer->pid, signal);
    }
  }

  void Stop(int signal) {
    for (Rank& rank : ranks_) {
      rank.member.stopped_by_launcher |= rank.member.running;
      rank.respawn_at = kNever;
    }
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
      TakeReports();  // It may have been admitted just before it ended.
      for (int number = 0; Rank & rank : ranks_) {
        Process& process = rank.newcomer ? *rank.newcomer : rank.member;
        if (process.running && process.pid == pid) {
          OnEnded(number, process, status);
          rank.newcomer.reset();
        }
        ++number;
      }
    }
  }

  void OnEnded(int number, Process& process, int status) {
    processes_.Forget(process.pid);
    process.running = false;
    process.status = status;
    process.end_order = ended_++;
    if (!process.failed() || stopping_) return;
    if (!options_.respawn || !under_way_) {
      if (!options_.keep_going && next_step_at_ == kNever)
        next_step_at_ = SystemClock().Now() + kTimeToNotice;
    } else if (std::ranges::any_of(ranks_, [](const Rank& rank) { return rank.member.running; })) {
      PlanRespawn(number, process);
    }
  }

  void KillDropped(pid_t pid) const {
    for (int number = 0; const Rank& rank : ranks_) {
      if (rank.member.running && rank.member.pid == getsid(pid)) {
        Say(fmt::format("the others have dropped rank {}, which was silent; killing it", number));
        kill(-rank.member.pid, SIGKILL);
      }
      ++number;
    }
  }

  void TakeReports() {
    for (char text[32] = {}; read(reports_.get(), text, sizeof text - 1) > 0;
         std::ranges::fill(text, '\0')) {
      char* mark = nullptr;
      const auto number = static_cast<std::size_t>(std::strtoul(text, &mark, 10));
      if (number >= ranks_.size()) continue;
      Rank& rank = ranks_[number];
      if (*mark == kDroppedMark) {
        if (options_.respawn) KillDropped(static_cast<pid_t>(std::strtol(mark + 1, nullptr, 10)));
        continue;
      }
      if (*mark != kAdmittedMark) {
        (rank.newcomer ? *rank.newcomer : rank.member).blames_another = true;
        continue;
      }
      under_way_ = true;
      if (rank.newcomer) {
        rank.member = *rank.newcomer;
        rank.newcomer.reset();
      }
    }
  }

  int Conclude() const {
    const auto first = std::ranges::min_element(ranks_, {}, [](const Rank& rank) {
      const Process& it = rank.member;
      return std::tuple(!it.failed(), it.stopped_by_launcher, it.blames_another, it.end_order);
    });
    const Process& culprit = first->member;
    if (!culprit.failed()) return 0;
    const auto others = std::ranges::count_if(ranks_, &Process::failed, &Rank::member) - 1;
    Say(fmt::format(
        "rank {} (pid {}) {}{}{}", first - ranks_.begin(), culprit.pid, culprit.fate(),
        options_.respawn && under_way_ && !culprit.stopped_by_launcher
            ? ", and was not admitted again"
            : "",
        others == 0 ? "" : fmt::format("; {} more failed or were stopped after it", others)));
    return culprit.exit_code();
  }

  const LaunchOptions& options_;
  Processes processes_;
  Fd signals_;
  Fd reports_;
  Fd port_;
  int master_port_ = 0;
  std::string report_name_;
  std::vector<Rank> ranks_;
  std::list<OutputRelay> relays_;
  int ended_ = 0;
  bool under_way_ = false;  // Whether start-up is over, and there is a job to join.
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
