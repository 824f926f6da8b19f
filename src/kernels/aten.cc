#include "kernels/aten.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "base/clock.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "kernels/invocation.h"
#include "node/environment.h"

namespace plait::kernels {
namespace {

using Provider = Status (*)(KernelContext&);

struct Shared {
  Mutex naming;
  std::string python PLAIT_GUARDED_BY(naming) = "python3";
  std::atomic<bool> expects_cuda{false};  // Publishes nothing.
  Mutex loading;                          // Held while the library is looked for.
  Status failure PLAIT_GUARDED_BY(loading);
  TimePoint failed_at PLAIT_GUARDED_BY(loading);
  std::atomic<Provider> provider{nullptr};  // Publishes the loaded library.
};

Shared& TheShared() {
  static auto* const shared = new Shared;  // Threads may outlive static destructors.
  return *shared;
}

Status Missing(std::string_view why) {
  return {Code::kFailedPrecondition, fmt::format("this worker cannot run PyTorch's ops: {}", why)};
}

struct Paths {
  std::filesystem::path provider;
  std::filesystem::path torch;  // Of libtorch_cpu.
};

// The last line that Python prints is "+" and the paths with a NUL between, or what is wrong.
Result<Paths> AskPython() {
  std::string python = Python();
  std::string flag = "-c";
  std::string code =
      "import sys; sys.path[:] = filter(None, sys.path); sys.stderr = sys.stdout\n"
      "from plait._torch_build import tell_provider; tell_provider()";
  int ends[2] = {};
  if (pipe2(ends, O_CLOEXEC) != 0) return SystemError("cannot make a pipe");
  const Fd ours = Fd::Adopt(ends[0]);
  Fd theirs = Fd::Adopt(ends[1]);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, theirs.get(), STDOUT_FILENO);
  posix_spawnattr_t how;
  posix_spawnattr_init(&how);
  posix_spawnattr_setflags(&how, POSIX_SPAWN_SETSIGMASK);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&how, &none);
  char* words[] = {python.data(), flag.data(), code.data(), nullptr};
  pid_t pid = 0;
  errno = posix_spawnp(&pid, words[0], &files, &how, words, environ);
  const Status started = errno == 0 ? Status() : SystemError("cannot run " + python);
  posix_spawnattr_destroy(&how);
  posix_spawn_file_actions_destroy(&files);
  theirs = {};

  std::string said(started.message());
  if (started.ok()) {
    char buffer[1024];
    for (ssize_t bytes = 0; (bytes = read(ours.get(), buffer, sizeof buffer)) != 0;) {
      if (bytes < 0 && errno != EINTR) break;
      if (bytes > 0) said.append(buffer, bytes);
    }
    while (waitpid(pid, nullptr, 0) < 0 && errno == EINTR) continue;
  }
  while (said.ends_with('\n')) said.pop_back();
  said.erase(0, said.rfind('\n') + 1);
  if (const std::size_t cut = said.find('\0'); said.starts_with('+') && cut != std::string::npos)
    return Paths{said.substr(1, cut - 1), said.substr(cut + 1)};
  return Missing(
      fmt::format("{}. PLAIT_PYTHON must name a Python with Plait and PyTorch, and is {}",
                  said.empty() ? "Python gave no answer" : said, python));
}

Result<Provider> Open() {
  PLAIT_TRY(Paths paths, AskPython());
  // A provider from the wheel cannot know where PyTorch is installed.
  if (dlopen(paths.torch.c_str(), RTLD_NOW | RTLD_LOCAL) == nullptr) return Missing(dlerror());
  void* library = dlopen(paths.provider.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, "PlaitAtenV1");
  if (entry == nullptr) return Missing(dlerror());
  // PyTorch decides at its first op, for good, whether it has CUDA. If this fails, ops on GPUs say
  // so.
  if (TheShared().expects_cuda.load(std::memory_order_relaxed))
    dlopen(paths.torch.replace_filename("libtorch_cuda.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  return *static_cast<Provider*>(entry);
}

Result<Provider> Load() {
  // Long enough to fail a stream of ops quickly. A later one finds a PyTorch installed meanwhile.
  constexpr Duration kBetweenTries = std::chrono::seconds(5);
  Shared& shared = TheShared();
  if (const Provider known = shared.provider.load(std::memory_order_acquire)) return known;
  const MutexLock lock(shared.loading);
  if (const Provider known = shared.provider.load(std::memory_order_relaxed)) return known;
  if (!shared.failure.ok() && SystemClock().Now() < shared.failed_at + kBetweenTries) {
    return shared.failure;
  }
  Result<Provider> opened = Open();
  if (opened.ok()) shared.provider.store(*opened, std::memory_order_release);
  shared.failure = opened.status();
  shared.failed_at = SystemClock().Now();
  return opened;
}

Status Aten(Invocation& call) {
  PLAIT_RETURN_IF_ERROR(call.Expect(kSmallWork + 1));
  PLAIT_TRY(const Provider provider, Load());
  PLAIT_RETURN_IF_ERROR(provider(call));
  for (const Value& output : call.outputs()) {
    if (!output || output->dtype() != DType::kUInt8) {
      return {Code::kInternal, "the kernel did not give a storage for each output"};
    }
  }
  return {};
}

}  // namespace

std::string_view LabelOf(std::string_view op, const Attributes& attributes) {
  const auto* label = op == "aten" ? std::get_if<std::string>(attributes.Find("label")) : nullptr;
  return label != nullptr ? *label : op;
}

std::string Python() {
  if (IsSet("PLAIT_PYTHON")) return std::string(Variable("PLAIT_PYTHON"));
  const MutexLock lock(TheShared().naming);
  return TheShared().python;
}

void SetPython(std::string path) {
  const MutexLock lock(TheShared().naming);
  TheShared().python = std::move(path);
}

void ExpectCuda() { TheShared().expects_cuda.store(true, std::memory_order_relaxed); }

void AddAten(Registry& registry) {
  Op op = MakeOp("aten", 0, nullptr, Aten, {"call", "outputs", "consumes", "label"});
  op.signature.most_inputs = kMostInputs;
  op.signature.outputs = {OutputType::Always(DType::kUInt8)};
  op.on_storages = true;
  registry.Add(std::move(op));
}

}  // namespace plait::kernels
