#include "transport/ucx/library.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <cstdlib>

namespace plait::ucx {
namespace {

Result<Library> Load() {
  // As it loads, UCX would take SIGHUP and the signals of a crash, which belong to the program.
  setenv("UCX_ERROR_SIGNALS", "", 0);
  setenv("UCX_DEBUG_SIGNO", "0", 0);
  setenv("UCX_WARN_UNUSED_ENV_VARS", "n", 0);
  void* handle = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  Library library;
  bool whole = handle != nullptr;
#define PLAIT_UCX_LOOK_UP(name) \
  whole = whole && (library.name = reinterpret_cast<decltype(library.name)>(dlsym(handle, #name)))
  PLAIT_UCX_FUNCTIONS(PLAIT_UCX_LOOK_UP);
#undef PLAIT_UCX_LOOK_UP
  if (whole) return library;
  return Status(
      Code::kFailedPrecondition,
      fmt::format("cannot load UCX 1.10 or later: {}. On Debian or Ubuntu: apt-get install "
                  "libucx0",
                  dlerror()));
}

}  // namespace

const Result<Library>& Library::Get() {
  static const auto* const library = new Result<Library>(Load());
  return *library;
}

}  // namespace plait::ucx
