#include "remote/grpc/spawner.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "base/try.h"
#include "base/wording.h"
#include "kernels/aten.h"

namespace plait::rpc {
namespace {

constexpr int kReadyFd = 3;
constexpr Duration kLongestStart = std::chrono::minutes(2);
constexpr Duration kGrace = std::chrono::seconds(3);

// It is installed in ../bin, and built beside this library.
Result<std::string> FindProgram() {
  Dl_info library = {};
  dladdr(reinterpret_cast<void*>(&FindProgram), &library);
  const std::filesystem::path folder = std::filesystem::path(library.dli_fname).parent_path();
  for (const char* relative : {"../bin/plait", "plait"}) {
    if (access((folder / relative).c_str(), X_OK) == 0) return (folder / relative).string();
  }
  return Status(Code::kFailedPrecondition, "cannot find the program plait near " + folder.string());
}

std::vector<char*> Pointers(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

// The worker writes "+" and its address, or "-" and an error, or "!" and what it has run out of. It
// then closes the pipe.
Result<std::string> ReadAddress(const Fd& pipe, const std::function<bool()>& interrupted) {
  const TimePoint end = SystemClock().Now() + kLongestStart;
  std::string said;
  while (true) {
    if (interrupted && interrupted()) return Status(Code::kCancelled, "interrupted");
    if (SystemClock().Now() > end)
      return Status(Code::kDeadlineExceeded, "it did not start in 2 minutes");
    pollfd watch = {pipe.get(), POLLIN, 0};
    if (poll(&watch, 1, 50) <= 0) continue;
    char buffer[1024];
    const ssize_t bytes = read(pipe.get(), buffer, sizeof buffer);
    if (bytes == 0) break;
    if (bytes > 0) said.append(buffer, bytes);
  }
  if (said.starts_with('+')) return said.substr(1);
  if (said.starts_with('-')) return Invalid("{}", said.substr(1));
  if (said.starts_with('!')) return Status(Code::kResourceExhausted, said.substr(1));
  return Status(Code::kPeerFailed, "it exited while starting");
}

}  // namespace

Result<std::unique_ptr<Spawner>> Spawner::Create(const WorkerOptions& options,
                                                 const std::string& token) {
  if (!options.ops.empty())
    return Invalid("a worker in another process takes ops only as plug-ins");
  if (!options.accelerators.empty())
    return Invalid("a worker in another process opens its own GPUs");
  auto spawner = std::make_unique<Spawner>();
  PLAIT_TRY(const std::string program, FindProgram());
  spawner->command_ = {program,
                       "worker",
                       "--listen=127.0.0.1:0",
                       fmt::format("--parent={}", getpid()),
                       fmt::format("--ready-fd={}", kReadyFd),
                       fmt::format("--devices={}", options.devices),
                       fmt::format("--memory-limit={}", options.memory_limit)};
  if (!options.data_dir.empty()) spawner->command_.push_back("--data-dir=" + options.data_dir);
  if (options.gpus) spawner->command_.push_back(fmt::format("--gpus={}", *options.gpus));
  for (const std::string& plugin : options.plugins)
    spawner->command_.push_back("--plugin=" + plugin);
  spawner->environment_ = {"PLAIT_TOKEN=" + token, "PLAIT_PYTHON=" + kernels::Python()};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (!text.starts_with("PLAIT_TOKEN=") && !text.starts_with("PLAIT_PYTHON=") &&
        !text.starts_with("TF_CONFIG=")) {
      spawner->environment_.emplace_back(text);
    }
  }
  PLAIT_TRY(spawner->loop_, EventLoop::Create());
  PLAIT_RETURN_IF_ERROR(spawner->loop_->Start("plait-spawner"));
  return spawner;
}

Result<Fd> Spawner::Launch(const std::string& job, int task) {
  int ends[2] = {};
  if (pipe2(ends, O_CLOEXEC) != 0) return SystemError("cannot make a pipe");
  Fd ours = Fd::Adopt(ends[0]);
  const Fd theirs = Fd::Adopt(ends[1]);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, theirs.get(), kReadyFd);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addclosefrom_np(&files, kReadyFd + 1);
  // A session of its own keeps the terminal's Ctrl-C from it.
  posix_spawnattr_t how;
  posix_spawnattr_init(&how);
  posix_spawnattr_setflags(&how, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&how, &none);
  std::vector<std::string> command = command_;
  command.insert(command.end(), {"--job=" + job, fmt::format("--task={}", task)});
  pid_t pid = 0;
  const int error = posix_spawn(&pid, command[0].c_str(), &files, &how, Pointers(command).data(),
                                Pointers(environment_).data());
  posix_spawnattr_destroy(&how);
  posix_spawn_file_actions_destroy(&files);
  errno = error;
  if (error != 0) return SystemError("cannot run " + command[0]);

  // Where this is not allowed, one that exits early stays a zombie until Stop.
  Result<Fd> exit = Fd::Open("", [&] { return static_cast<int>(syscall(SYS_pidfd_open, pid, 0)); });
  if (exit.ok()) loop_->Watch(exit->get(), false, [this, pid] { Reap(pid, false); });
  children_[pid] = exit.ok() ? *std::move(exit) : Fd();
  return ours;
}

bool Spawner::Reap(int pid, bool block) {
  if (waitpid(pid, nullptr, block ? 0 : WNOHANG) == 0) return false;
  loop_->Unwatch(children_[pid].get());
  children_.erase(pid);
  return true;
}

Result<std::vector<std::string>> Spawner::Spawn(
    const std::vector<std::pair<std::string, int>>& tasks,
    const std::function<bool()>& interrupted) {
  std::vector<Result<Fd>> pipes;
  {
    const MutexLock lock(mutex_);
    if (!loop_) return Status(Code::kFailedPrecondition, "the cluster is closed");
    loop_->Run([&] {
      for (const auto& [job, task] : tasks) pipes.push_back(Launch(job, task));
    });
  }
  std::vector<std::string> addresses;
  for (const Result<Fd>& pipe : pipes) {
    const auto& [job, task] = tasks[addresses.size()];
    const Result<std::string> address = pipe.ok() ? ReadAddress(*pipe, interrupted) : pipe.status();
    if (!address.ok()) {
      return address.status().WithContext(fmt::format("cannot start /job:{}/task:{}", job, task));
    }
    addresses.push_back(*address);
  }
  return addresses;
}

void Spawner::Stop() {
  const MutexLock lock(mutex_);
  if (!loop_) return;
  // On the loop, since its thread's end would kill them.
  loop_->Run([this] {
    for (const auto& [pid, exit] : children_) {
      kill(pid, SIGTERM);
      kill(pid, SIGCONT);
    }
    const TimePoint end = loop_->Now() + kGrace;
    while (!children_.empty()) {
      const int pid = children_.begin()->first;
      const bool late = loop_->Now() > end;
      if (late) kill(pid, SIGKILL);
      pollfd watch = {children_.begin()->second.get(), POLLIN, 0};
      if (!Reap(pid, late)) poll(&watch, 1, 20);
    }
  });
  loop_.reset();
}

}  // namespace plait::rpc
