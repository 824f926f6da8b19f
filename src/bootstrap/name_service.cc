#include "bootstrap/name_service.h"

#include <dlfcn.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#if __has_include(<pmix.h>)
#include <pmix.h>
#endif

#include "base/mutex.h"
#include "base/try.h"
#include "node/environment.h"

namespace plait {
namespace {

using Found = Result<std::optional<std::string>>;

Status Unusable(std::string_view why) {
  return {Code::kUnavailable,
          fmt::format("cannot find rank 0 through mpirun: {}. Set MASTER_ADDR to its host", why)};
}

class Pmi {
 public:
  // The launcher takes a process that exits without signing out for one that has crashed.
  static Result<Pmi*> Get() {
    static Pmi pmi;
    static const Status* const joined =
        new Status(pmi.Ask("cmd=init pmi_version=1 pmi_subversion=1").status());
    return joined->ok() ? Result(&pmi) : *joined;
  }
  ~Pmi() {
    if (pid_ == getpid()) static_cast<void>(Ask("cmd=finalize"));
  }

  Status Publish(const std::string& name, const std::string& text) {
    PLAIT_TRY(const std::string answer,
              Ask(fmt::format("cmd=publish_name service={} port={}", name, text)));
    return Field(answer, "rc").value_or("0") == "0" ? Status() : Unusable(answer);
  }

  Found LookUp(const std::string& name) {
    PLAIT_TRY(const std::string answer, Ask("cmd=lookup_name service=" + name));
    return Field(answer, "rc").value_or("0") == "0" ? Field(answer, "port") : std::nullopt;
  }

 private:
  static std::optional<std::string> Field(const std::string& answer, std::string_view key) {
    const std::size_t at = answer.find(fmt::format(" {}=", key));
    if (at == std::string::npos) return std::nullopt;
    const std::string rest = answer.substr(at + key.size() + 2);
    return rest.substr(0, rest.find(' '));
  }

  ino_t Identity() const {
    struct stat about = {};
    return fstat(fd_, &about) == 0 ? about.st_ino : 0;
  }

  Result<std::string> Ask(std::string request) {
    constexpr int kPatienceMs = 30'000;
    constexpr std::size_t kLongestAnswer = 4096;
    const MutexLock lock(mutex_);
    request += '\n';
    // MPI_Finalize closes it, and the number may since stand for something else.
    if (Identity() != identity_ || send(fd_, request.data(), request.size(), MSG_NOSIGNAL) < 0) {
      return Unusable("its socket is closed");
    }
    std::string answer;
    for (char letter = 0; answer.size() < kLongestAnswer; answer += letter) {
      pollfd watch = {fd_, POLLIN, 0};
      int ready = 0;
      while ((ready = poll(&watch, 1, kPatienceMs)) < 0 && errno == EINTR) continue;
      if (ready <= 0 || read(fd_, &letter, 1) != 1) break;
      if (letter == '\n') return answer;
    }
    return Unusable("it gave no answer");
  }

  const int fd_ = ParseNumber(Variable("PMI_FD"), 0).value_or(-1);
  const ino_t identity_ = Identity();
  const pid_t pid_ = getpid();
  Mutex mutex_;  // Held for a request and its answer.
};

#ifdef PMIX_SUCCESS

class Pmix {
 public:
  static Result<Pmix*> Get() {
    static Pmix pmix;
    return pmix.failure_.ok() ? Result(&pmix) : pmix.failure_;
  }
  // The library counts its users, so this leaves an MPI in the same process alone.
  ~Pmix() {
    if (failure_.ok() && pid_ == getpid())
      Find<decltype(PMIx_Finalize)>("PMIx_Finalize")(nullptr, 0);
  }

  Status Publish(const std::string& name, std::string text) const {
    pmix_info_t entry = {};
    Key(name).copy(entry.key, PMIX_MAX_KEYLEN);
    entry.value.type = PMIX_STRING;
    entry.value.data.string = text.data();
    return Check(Find<decltype(PMIx_Publish)>("PMIx_Publish")(&entry, 1));
  }

  Found LookUp(const std::string& name) const {
    pmix_pdata_t entry = {};
    Key(name).copy(entry.key, PMIX_MAX_KEYLEN);
    const pmix_status_t status = Find<decltype(PMIx_Lookup)>("PMIx_Lookup")(&entry, 1, nullptr, 0);
    if (status != PMIX_SUCCESS || entry.value.type != PMIX_STRING)
      return std::optional<std::string>();
    const std::unique_ptr<char, decltype(&std::free)> text(entry.value.data.string, std::free);
    return std::optional<std::string>(text.get());
  }

 private:
  Pmix() : library_(dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL)) {
    failure_ = library_ == nullptr
                   ? Unusable(fmt::format("{} (on Debian or Ubuntu: apt-get install libpmix-dev)",
                                          dlerror()))
                   : Check(Find<decltype(PMIx_Init)>("PMIx_Init")(&self_, nullptr, 0));
  }

  template <typename Function>
  Function* Find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(library_, name));
  }
  Status Check(pmix_status_t status) const {
    if (status == PMIX_SUCCESS) return {};
    return Unusable(fmt::format("PMIx says {}",
                                Find<decltype(PMIx_Error_string)>("PMIx_Error_string")(status)));
  }
  std::string Key(const std::string& name) const {
    return fmt::format("{}.{}", name, self_.nspace);
  }

  void* const library_;
  const pid_t pid_ = getpid();
  pmix_proc_t self_ = {};
  Status failure_;
};

#endif

template <typename Use>
auto With(NameService service, Use use) -> std::invoke_result_t<Use, Pmi&> {
  if (service == NameService::kPmi) {
    PLAIT_TRY(Pmi * pmi, Pmi::Get());
    return use(*pmi);
  }
#ifdef PMIX_SUCCESS
  PLAIT_TRY(Pmix * pmix, Pmix::Get());
  return use(*pmix);
#else
  return Unusable("this Plait was built without libpmix-dev");
#endif
}

}  // namespace

Status Publish(NameService service, const std::string& name, const std::string& text) {
  return With(service, [&](auto& own) { return own.Publish(name, text); });
}

Found LookUp(NameService service, const std::string& name) {
  return With(service, [&](auto& own) { return own.LookUp(name); });
}

}  // namespace plait
