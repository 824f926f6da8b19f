#include "bootstrap/placement.h"

#include <netdb.h>
#include <sys/socket.h>

#include <memory>

#include "base/hash.h"
#include "base/try.h"
#include "node/environment.h"
#include "node/host.h"
#include "node/settings.h"

namespace plait {
namespace {

// MASTER_PORT itself is PyTorch's, and this is the one after its default.
constexpr int kDefaultPort = 29501;

// The first of them that is set, or else the last.
const char* FirstSet(std::initializer_list<const char*> names) {
  return *std::find_if(names.begin(), names.end() - 1, IsSet);
}

Result<Placement> Ranked(const char* rank_name, const char* size_name) {
  PLAIT_TRY(const int size, WholeVariable(size_name, 1, kMostRanks));
  PLAIT_TRY(const int rank, WholeVariable(rank_name, 0, size - 1));
  return Placement{.rank = rank, .size = size, .launched = true, .port = kDefaultPort};
}

std::string SocketName(std::string_view job) {
  std::uint64_t hash = 0;
  for (const char letter : job) hash = Hash().Add(hash).Add(letter).value();
  return fmt::format("{:x}", hash);
}

// MASTER_ADDR and MASTER_PORT have the last word under any launcher.
Result<Placement> WithMaster(Placement placement, bool one_host) {
  if (placement.size == 1) return placement;
  if (IsSet("MASTER_PORT")) {
    PLAIT_TRY(const int port, WholeVariable("MASTER_PORT", 1, kLastPort - 1));
    placement.port = port + 1;
  }
  std::string_view host = Variable("MASTER_ADDR");
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (!host.empty()) placement.host = host;
  // This must not depend on how a name resolves, which differs from host to host.
  // With several nodes of torchrun, the others may know rank 0's by another name.
  const bool several_nodes = IsSet("LOCAL_WORLD_SIZE") && !one_host;
  placement.may_span_hosts = !one_host && !several_nodes && host == "localhost";
  one_host |= !several_nodes && (host == "localhost" || IsLoopback(host));
  if (!one_host) placement.socket_name.clear();
  if (one_host && placement.socket_name.empty()) {
    placement.socket_name = std::to_string(placement.port - 1);
  }
  if (one_host || !placement.host.empty()) placement.names = NameService::kNone;
  if (one_host || !placement.host.empty() || placement.names != NameService::kNone)
    return placement;
  return BadVariable("MASTER_ADDR", "the name or address of rank 0's host");
}

Result<Placement> UnderTorchrun() {
  PLAIT_TRY(const Placement placement, Ranked("RANK", "WORLD_SIZE"));
  if (placement.size > 1)
    PLAIT_RETURN_IF_ERROR(WholeVariable("MASTER_PORT", 1, kLastPort - 1).status());
  return WithMaster(placement, Variable("LOCAL_WORLD_SIZE") == Variable("WORLD_SIZE"));
}

Result<Placement> UnderOpenMpi() {
  PLAIT_TRY(Placement placement, Ranked("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"));
  if (IsSet("PMIX_NAMESPACE")) {
    placement.names = NameService::kPmix;
    placement.socket_name = SocketName(Variable("PMIX_NAMESPACE"));
  }
  return WithMaster(placement,
                    Variable("OMPI_COMM_WORLD_LOCAL_SIZE") == Variable("OMPI_COMM_WORLD_SIZE"));
}

Result<Placement> UnderMpich() {
  PLAIT_TRY(Placement placement, Ranked("PMI_RANK", "PMI_SIZE"));
  // The launcher's one process on this host is at the other end.
  ucred proxy = {};
  socklen_t size = sizeof proxy;
  const int fd = ParseNumber(Variable("PMI_FD"), 0).value_or(-1);
  if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &proxy, &size) == 0) {
    placement.names = NameService::kPmi;
    placement.socket_name = fmt::format("mpich-{}", proxy.pid);
  }
  return WithMaster(placement, Variable("MPI_LOCALNRANKS") == Variable("PMI_SIZE"));
}

// A batch script and the shell of salloc have SLURM_PROCID too, but are no tasks of a step.
bool InSlurmStep() {
  constexpr std::uint64_t kFirstSpecialStep = 0xfffffff0;
  const auto step =
      ParseNumber(Variable(FirstSet({"SLURM_STEP_ID", "SLURM_STEPID"})), std::uint64_t{0});
  return IsSet("SLURM_PROCID") &&
         (step ? *step < kFirstSpecialStep
               : IsSet("SLURM_STEP_NODELIST") || IsSet("SLURM_STEP_NUM_TASKS"));
}

Result<Placement> UnderSlurm() {
  PLAIT_TRY(Placement placement,
            Ranked("SLURM_PROCID", FirstSet({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"})));
  const char* name = FirstSet({"SLURM_STEP_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NODELIST"});
  const Result<NodeList> nodes = NodeList::Parse(Variable(name));
  if (!nodes.ok()) return BadVariable(name, "a list of nodes like gpu[01-04,7],login");
  const auto number = [](const char* first, const char* second) {
    return ParseNumber(Variable(FirstSet({first, second})), std::uint64_t{0}).value_or(0);
  };
  const std::uint64_t job = number("SLURM_JOB_ID", "SLURM_JOBID");
  const std::uint64_t step = number("SLURM_STEP_ID", "SLURM_STEPID");
  placement.host = nodes->first;
  placement.socket_name = fmt::format("slurm-{}.{}", job, step);
  // Below the ports that the system hands out, and apart for the steps of neighbouring jobs.
  placement.port = 20000 + static_cast<int>((job * 101 + step) % 9001);
  return WithMaster(placement, !nodes->several);
}

// A pod is named after its Job and its index, and the first one is in the same subdomain.
Result<Placement> UnderKubernetes() {
  if (!IsSet("WORLD_SIZE")) {
    return BadVariable("WORLD_SIZE",
                       "the Job's number of completions, which Kubernetes does not tell a pod");
  }
  PLAIT_TRY(Placement placement, Ranked("JOB_COMPLETION_INDEX", "WORLD_SIZE"));
  const std::string own = IsSet("HOSTNAME") ? std::string(Variable("HOSTNAME")) : HostName();
  std::string full = own;
  const addrinfo hints = {.ai_flags = AI_CANONNAME};
  if (addrinfo* found = nullptr;
      !IsSet("MASTER_ADDR") && getaddrinfo(own.c_str(), nullptr, &hints, &found) == 0) {
    if (found->ai_canonname != nullptr) full = found->ai_canonname;
    freeaddrinfo(found);
  }
  const std::size_t dot = std::min(full.find('.'), full.size());
  const std::string suffix = fmt::format("-{}", placement.rank);
  if (std::string_view(full).substr(0, dot).ends_with(suffix)) {
    placement.host = full.replace(dot - suffix.size(), suffix.size(), "-0");
  }
  return WithMaster(placement, false);
}

struct Launcher {
  const char* rank;
  Result<Placement> (*place)();
};

Launcher Innermost() {
  if (IsSet("RANK")) return {"RANK", UnderTorchrun};
  if (IsSet("OMPI_COMM_WORLD_RANK")) return {"OMPI_COMM_WORLD_RANK", UnderOpenMpi};
  // srun can set PMI_RANK as well, and MPICH's launcher can be started by srun.
  if (IsSet("PMI_RANK") && (IsSet("MPI_LOCALNRANKS") || !InSlurmStep()))
    return {"PMI_RANK", UnderMpich};
  if (InSlurmStep()) return {"SLURM_PROCID", UnderSlurm};
  if (IsSet("JOB_COMPLETION_INDEX")) return {"JOB_COMPLETION_INDEX", UnderKubernetes};
  return {"RANK", [] { return IsSet("WORLD_SIZE") ? UnderTorchrun() : Placement(); }};
}

}  // namespace

Result<NodeList> NodeList::Parse(std::string_view text) {
  NodeList list;
  bool in_range = false;
  bool skipping = false;  // The rest of a range.
  for (const char letter : text) {
    if (letter == '[' || letter == ']') {
      if (std::exchange(in_range, letter == '[') == (letter == '['))
        return Invalid("unmatched bracket");
      skipping = false;
    } else if (letter == ',' || (in_range && letter == '-')) {
      list.several = skipping = true;
      if (!in_range) break;
    } else if (!skipping) {
      list.first += letter;
    }
  }
  if (in_range || list.first.empty()) return Invalid("it is incomplete");
  return list;
}

Result<Placement> Placement::FromEnvironment() { return Innermost().place(); }

Result<int> Placement::RankFromEnvironment() {
  const char* name = Innermost().rank;
  return IsSet(name) ? WholeVariable(name, 0, kMostRanks - 1) : 0;
}

}  // namespace plait
