#include "processes.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>

namespace plait::cli {
namespace {

// The parent's end is an Fd, which a forked child loses. The child's end must survive the fork.
struct Pipe {
  Pipe() = default;
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe() { CloseChildEnd(); }

  Status Open(bool parent_reads) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return SystemError("cannot create a pipe");
    parent = Fd::Adopt(ends[parent_reads ? 0 : 1]);
    child = ends[parent_reads ? 1 : 0];
    return {};
  }
  void CloseChildEnd() {
    if (child >= 0) close(std::exchange(child, -1));
  }

  Fd parent;
  int child = -1;
};

void Tell(int fd, int number) {
  [[maybe_unused]] const ssize_t n = write(fd, &number, sizeof number);
}

[[noreturn]] void Guard(int pipe) {
  setsid();
  prctl(PR_SET_NAME, "plait-guardian");
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(fd);
  std::set<pid_t> groups;
  for (pid_t pid = 0; read(pipe, &pid, sizeof pid) == sizeof pid;) {
    if (pid > 0) groups.insert(pid);
    groups.erase(-pid);
  }
  for (const pid_t group : groups) kill(-group, SIGKILL);
  _exit(0);
}

void PrepareChild(pid_t launcher, bool reads_input) {
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) _exit(1);
  if (!reads_input) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  // A shell starts background jobs with the first two ignored, and Python ignores the others.
  for (const int number : {SIGINT, SIGQUIT, SIGPIPE, SIGXFSZ}) std::signal(number, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
}

std::vector<pid_t> Children() {
  std::vector<pid_t> children;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", error)) {
    // "PID (NAME) STATE PARENT ...", where the name can hold anything.
    std::string line;
    std::getline(std::ifstream(entry.path() / "stat"), line);
    const std::size_t name_end = line.rfind(") ");
    if (name_end != std::string::npos && name_end + 4 < line.size() &&
        std::strtol(&line[name_end + 4], nullptr, 10) == getpid()) {
      children.push_back(static_cast<pid_t>(std::strtol(line.c_str(), nullptr, 10)));
    }
  }
  return children;
}

}  // namespace

Result<Processes> Processes::Create() {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  Pipe pipe;
  PLAIT_RETURN_IF_ERROR(pipe.Open(false));
  const pid_t guardian = fork();
  if (guardian < 0) return SystemError("cannot start a process");
  if (guardian == 0) Guard(pipe.child);
  return Processes(std::move(pipe.parent));
}

Result<Child> Processes::Spawn(const std::vector<std::string>& command,
                               const std::map<std::string, std::string>& variables,
                               bool reads_input) {
  Pipe out;
  Pipe err;
  Pipe failure;  // Closed by a successful exec, or given its errno.
  for (Pipe* pipe : {&out, &err, &failure}) PLAIT_RETURN_IF_ERROR(pipe->Open(true));
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);

  const pid_t launcher = getpid();
  const pid_t pid = fork();
  if (pid < 0) return SystemError("cannot start a process");
  if (pid == 0) {
    PrepareChild(launcher, reads_input);
    dup2(out.child, STDOUT_FILENO);
    dup2(err.child, STDERR_FILENO);
    for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
    execvp(arguments[0], arguments.data());
    Tell(failure.child, errno);
    _exit(1);
  }
  Tell(guardian_.get(), pid);
  failure.CloseChildEnd();
  if (int error = 0; read(failure.parent.get(), &error, sizeof error) == sizeof error) {
    errno = error;
    return SystemError(fmt::format("cannot run \"{}\"", command[0]));
  }
  for (const Pipe* pipe : {&out, &err}) fcntl(pipe->parent.get(), F_SETFL, O_NONBLOCK);
  return Child{pid, std::move(out.parent), std::move(err.parent)};
}

void Processes::Forget(pid_t pid) const {
  kill(-pid, SIGKILL);
  Tell(guardian_.get(), -pid);
}

void Processes::KillAll() {
  // Each round makes children of the grandchildren.
  for (bool killed = true; killed;) {
    killed = false;
    for (const pid_t pid : Children()) {
      if (kill(pid, SIGKILL) != 0) continue;
      waitpid(pid, nullptr, 0);
      killed = true;
    }
  }
}

}  // namespace plait::cli
