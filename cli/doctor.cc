#include "doctor.h"

#include <fmt/format.h>
#include <sys/resource.h>

#include <bit>
#include <cstdio>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/cores.h"
#include "base/fd.h"
#include "base/wording.h"
#include "kernels/aten.h"
#include "node/settings.h"
#include "plait/plait.h"
#include "tensor/reduce.h"
#include "transport/ucx/link.h"

namespace plait::cli {
namespace {

// What is optional may be absent.
enum class Verdict : std::uint8_t { kOk, kAbsent, kFailed };

std::string Quoted(std::string_view word) {
  return fmt::format("'{}'", fmt::join(Split(word, '\''), "'\\''"));
}

// Gives the lines that it printed, or them as an error.
Result<std::vector<std::string>> Shell(const std::string& command) {
  std::FILE* pipe = popen((command + " 2>&1 </dev/null").c_str(), "r");
  if (pipe == nullptr) return SystemError("cannot start a shell");
  std::string text;
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) text += static_cast<char>(letter);
  while (text.ends_with('\n')) text.pop_back();
  if (pclose(pipe) != 0) return Status(Code::kUnavailable, text);
  return Split(text, '\n');
}

class Examination {
 public:
  int Run(bool build) {
    Say("version", Verdict::kOk, Version());
    Say("SIMD", Verdict::kOk, SimdLevel());
    Cores();
    Descriptors();
    const Status settings = Settings::FromEnvironment().status();
    Say("settings", settings, Verdict::kFailed,
        "every PLAIT_ variable that is set has a good value");
    const Status ucx = CheckUcx();
    if (settings.ok()) {
      SelfTest("shm", "Check that this user may use memfd_create and Unix sockets.");
      SelfTest("tcp", "Check that loopback is up, and that PLAIT_PORTS has free ports.");
    }
    Say("UCX", ucx, Verdict::kAbsent, "loaded; PLAIT_TRANSPORT=ucx uses it");
    Cuda();
    PyTorch(build);
    return failed_ ? 1 : 0;
  }

 private:
  void Say(std::string_view what, Verdict verdict, std::string_view text) {
    constexpr std::array<std::string_view, 3> kWords = {"ok", "absent", "FAILED"};
    fmt::print("{:<12} {:<7} {}\n", what, NameOf(verdict, kWords),
               fmt::join(Split(text, '\n'), "\n" + std::string(21, ' ')));
    std::fflush(stdout);
    failed_ |= verdict == Verdict::kFailed;
  }

  void Say(std::string_view what, const Status& status, Verdict otherwise, std::string_view good) {
    status.ok() ? Say(what, Verdict::kOk, good) : Say(what, otherwise, status.message());
  }

  void Cores() {
    int cores = 0;
    for (const char bits : AffinityMask()) cores += std::popcount(static_cast<unsigned char>(bits));
    const std::optional<double> quota = CpuQuota();
    Say("cores", Verdict::kOk,
        fmt::format("{} usable{}; more ranks than that work, but wait by yielding", cores,
                    quota ? fmt::format(", with a quota of {:g}", *quota) : ""));
  }

  void Descriptors() {
    constexpr rlim_t kEnough = 256;
    rlimit limit = {};
    getrlimit(RLIMIT_NOFILE, &limit);
    const bool enough = limit.rlim_cur >= kEnough;
    Say("descriptors", enough ? Verdict::kOk : Verdict::kFailed,
        fmt::format("{}{}", limit.rlim_cur,
                    enough ? "" : " are too few for most jobs: run ulimit -n 4096"));
  }

  // The benchmark checks its sums.
  void SelfTest(std::string_view link, std::string_view advice) {
    const std::string what = fmt::format("{} link", link);
    const auto lines =
        Shell(fmt::format("PLAIT_TRACE= PLAIT_TRANSPORT={} PLAIT_PEER_TIMEOUT=10 {} bench "
                          "all_reduce -n 2 --sizes 8,1M --seconds 0.05 --json",
                          link, Quoted(std::filesystem::read_symlink("/proc/self/exe").string())));
    if (!lines.ok())
      return Say(what, Verdict::kFailed, fmt::format("{}\n{}", lines.status().message(), advice));
    std::vector<std::string> times;
    for (const std::string& line : *lines) {
      const auto row = nlohmann::json::parse(line, nullptr, false);
      if (row.is_object())
        times.push_back(fmt::format("{} bytes in {:.1f} us", row.value("bytes", 0),
                                    row.value("median_us", 0.0)));
    }
    Say(what, Verdict::kOk, fmt::format("two ranks sum {}", fmt::join(times, " and ")));
  }

  void Cuda() {
    const Result<int> count = CountGpus();
    if (!count.ok()) return Say("CUDA", Verdict::kAbsent, count.status().message());
    const std::array<int, 1> sent = {42};
    std::array<int, 1> back = {};
    const Result<Tensor> there = (*OpenGpu(0))->Empty(DType::kInt32, {1});
    Status status = there.ok() ? CopyAsync(Tensor::Of(sent), *there).Wait() : there.status();
    if (status.ok()) status = CopyAsync(*there, Tensor::Of(back)).Wait();
    if (status.ok() && back != sent)
      status = {Code::kInternal, "a copy to GPU 0 and back gave something else"};
    Say("CUDA", status, Verdict::kFailed,
        fmt::format("{} visible; a copy to GPU 0 and back works", *count));
  }

  void PyTorch(bool build) {
    const std::string python = kernels::Python();
    const auto lines = Shell(
        fmt::format("cd / && {} -m plait._doctor {}", Quoted(python), build ? "--build" : ""));
    if (!lines.ok()) {
      return Say("PyTorch", build ? Verdict::kFailed : Verdict::kAbsent,
                 fmt::format("{}\nPLAIT_PYTHON must name a Python that has Plait, and is {}",
                             lines.status().message(), python));
    }
    for (const std::string& line : *lines) {
      const std::vector<std::string> fields = Split(line, '\t');
      if (fields.size() != 3) continue;
      Say(fields[0],
          fields[1] == "ok"       ? Verdict::kOk
          : fields[1] == "absent" ? Verdict::kAbsent
                                  : Verdict::kFailed,
          fields[2]);
    }
  }

  bool failed_ = false;
};

}  // namespace

int Doctor(bool build) {
  if (build) fmt::print("What is not compiled for PyTorch yet takes about a minute a part.\n");
  return Examination().Run(build);
}

}  // namespace plait::cli
