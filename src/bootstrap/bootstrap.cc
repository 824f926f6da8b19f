#include "bootstrap/bootstrap.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <map>

#include "base/cores.h"
#include "base/team.h"
#include "base/try.h"
#include "base/wire.h"
#include "node/host.h"

namespace plait {
namespace {

struct ProcessInfo {
  std::string Encode() const {
    WireWriter writer;
    writer.Put(kProtocolVersion)
        .Put(tasks)
        .Put(devices)
        .Put(pid)
        .Put(global_rank)
        .Put(transport)
        .Put(tls)
        .Put(threads)
        .Put(locality.node)
        .Put(locality.cache)
        .Put(addresses);
    writer.PutString(host_name)
        .PutString(host_id)
        .PutString(cpus)
        .PutString(name)
        .PutString(salt)
        .PutString(store_host);
    return writer.bytes();
  }

  static Result<ProcessInfo> Decode(std::string_view bytes, int task) {
    WireReader reader(bytes);
    const auto version = reader.Get<std::uint32_t>();
    ProcessInfo info;
    for (int* number : {&info.tasks, &info.devices, &info.pid, &info.global_rank})
      *number = reader.Get<int>();
    info.transport = reader.Get<Transport>();
    info.tls = reader.Get<bool>();
    for (int* number : {&info.threads, &info.locality.node, &info.locality.cache})
      *number = reader.Get<int>();
    info.addresses = reader.Get<std::uint64_t>();
    for (std::string* text :
         {&info.host_name, &info.host_id, &info.cpus, &info.name, &info.salt, &info.store_host}) {
      *text = reader.GetString();
    }
    if (version == kProtocolVersion && reader.Finished() && info.devices > 0 &&
        info.devices <= kMostRanks && info.global_rank < kMostRanks &&
        info.transport <= Transport::kUcx && info.threads >= 0 &&
        info.threads <= Team::kMostThreads) {
      return info;
    }
    return Status(Code::kMismatch,
                  fmt::format("rank {} speaks another protocol (version {}, against {} here): "
                              "install the same Plait release everywhere",
                              task, version, kProtocolVersion),
                  {task});
  }

  std::string UnixAddress(int device) const {
    return fmt::format("unix:plait-{}-{}", name, device);
  }

  int tasks = 0;
  int devices = 0;
  int pid = 0;
  int global_rank = -1;
  Transport transport = Transport::kAuto;
  std::string host_name;
  std::string host_id;
  std::string cpus;
  std::string name;
  std::string salt;        // That of task 0 goes into the secret.
  std::string store_host;  // Numeric, as this process reaches it. Empty if that is its own host.
  bool tls = false;
  int threads = 0;  // As in Settings.
  Locality locality;
  std::uint64_t addresses = 0;  // A hash of its host's.
};

int CountCpus(std::string_view mask) {
  int count = 0;
  for (const char bits : mask) count += std::popcount(static_cast<unsigned char>(bits));
  return count;
}

// Reading the host takes milliseconds, and a few ranks talk straight to each other wherever they
// are.
Locality OwnLocality(std::int64_t members) {
  constexpr int kFew = 8;
  const std::string cpus = AffinityMask();
  const bool bound = CountCpus(cpus) < sysconf(_SC_NPROCESSORS_CONF);
  return members > kFew && bound ? LocalityOf(cpus) : Locality();
}

ProcessInfo OwnInfo(int tasks, int devices, int global_rank, const std::string& store_host,
                    const Settings& settings) {
  return {tasks,
          devices,
          getpid(),
          global_rank,
          settings.transport,
          HostName(),
          HostId(),
          AffinityMask(),
          Hex(SystemRandom().Bytes(12)),
          SystemRandom().Bytes(16),
          IsOwnHost(store_host) ? "" : store_host,
          settings.tls != nullptr,
          settings.threads,
          OwnLocality(std::int64_t{tasks} * devices),
          HashOfAddresses()};
}

// Processes with one host id and different addresses are on clones, or on a host whose addresses
// have just changed. Each then says which is the first of them that it can reach.
Status TellClonesApart(const StoreAllGather& all_gather, std::vector<ProcessInfo>& infos) {
  const ProcessInfo& own = infos[all_gather.task];
  std::map<std::string, std::map<std::uint64_t, int>> firsts;
  for (int task = 0; const ProcessInfo& info : infos)
    firsts[info.host_id].emplace(info.addresses, task++);
  if (std::ranges::all_of(firsts, [](const auto& it) { return it.second.size() == 1; })) return {};
  int first = firsts[own.host_id][own.addresses];
  for (const auto& [addresses, task] : firsts[own.host_id]) {
    if (task < first && ListensHere(infos[task].UnixAddress(0))) first = task;
  }
  return all_gather.Run("host", std::to_string(first), [&](int other, const std::string& value) {
    std::string& id = infos[other].host_id;
    if (firsts[id].size() > 1) id.insert(0, value + ":");
    return Status();
  });
}

Result<Roster> DrawRoster(const std::vector<ProcessInfo>& infos, const Settings& settings) {
  Roster roster;
  roster.secret = settings.token + infos[0].salt;
  std::map<std::string_view, int> hosts;
  for (const ProcessInfo& info : infos) hosts.emplace(info.host_id, hosts.size());
  for (int task = 0; const ProcessInfo& info : infos) {
    if (info.transport == Transport::kShm && hosts.size() > 1) {
      return Status(Code::kInvalidArgument,
                    fmt::format("rank {} has PLAIT_TRANSPORT=shm, but the job spans {} hosts",
                                roster.size(), hosts.size()));
    }
    if (info.tls != infos[0].tls) {
      return Status(Code::kMismatch,
                    fmt::format("rank {} uses TLS and rank {} does not: set PLAIT_TLS_CA and the "
                                "rest on all or on none",
                                info.tls ? roster.size() : 0, info.tls ? 0 : roster.size()),
                    {roster.size()});
    }
    // UCX is for between hosts. On a single one it is there to be tried out, and so takes all.
    const bool ucx = info.transport == Transport::kUcx;
    const Transport otherwise = hosts.size() > 1 ? Transport::kAuto : Transport::kTcp;
    if (roster.size() + info.devices > kMostRanks) {
      return Status(Code::kInvalidArgument,
                    fmt::format("the job has more members than the limit of {}", kMostRanks));
    }
    for (int device = 0; device < info.devices; ++device) {
      const int global_rank = info.global_rank < 0 ? roster.size() : info.global_rank + device;
      roster.members.push_back({info.host_name, info.pid, hosts[info.host_id], task,
                                ucx ? otherwise : info.transport, info.UnixAddress(device), "",
                                global_rank, ucx, info.locality,
                                HostIdWith(info.host_id, info.addresses)});
    }
    ++task;
  }
  return roster;
}

// A launcher that binds each rank to a core of its own leaves them enough between them.
double CoresPerMember(const std::vector<ProcessInfo>& infos, const ProcessInfo& own,
                      std::optional<double> quota) {
  const auto kernel = [](const ProcessInfo& info) {
    return info.host_id.substr(0, info.host_id.find('/'));
  };
  std::string cpus;
  int members = 0;
  for (const ProcessInfo& info : infos) {
    if (kernel(info) != kernel(own)) continue;
    members += info.devices;
    cpus.resize(std::max(cpus.size(), info.cpus.size()));
    for (std::size_t i = 0; i < info.cpus.size(); ++i)
      cpus[i] = static_cast<char>(cpus[i] | info.cpus[i]);
  }
  const int cores = CountCpus(cpus);
  return std::min<double>(cores, quota.value_or(cores)) / members;
}

// Half of a member's CPUs, since two of them are often one core.
int ThreadsOf(const ProcessInfo& info, double cores_per_member) {
  constexpr int kMostByDefault = 4;
  if (info.threads > 0) return info.threads;
  const int own = std::min(static_cast<int>(cores_per_member), CountCpus(info.cpus) / info.devices);
  return std::clamp(own / 2, 1, kMostByDefault);
}

Result<std::string> ListenOnTcp(Membership& membership, std::string_view host,
                                const Settings& settings) {
  return ListenOnFreePort(host, settings,
                          [&](std::string_view at) { return membership.Listen(at); });
}

Status ShareTcpAddresses(const StoreAllGather& all_gather, std::span<Membership* const> memberships,
                         const std::string& toward, const Settings& settings, Roster& roster) {
  const bool one_host = std::ranges::all_of(roster.members, [](auto& m) { return m.host == 0; });
  const Result<std::string> host =
      one_host ? Result(std::string("127.0.0.1")) : OutwardHost(settings.interfaces, toward);
  // A failure is posted too, so that the others hear of it and need not wait.
  Status own = host.status();
  WireWriter addresses;
  for (std::size_t device = 0; own.ok() && device < memberships.size(); ++device) {
    const Result<std::string> address = ListenOnTcp(*memberships[device], *host, settings);
    own = address.status();
    if (own.ok()) addresses.PutString(*address);
  }
  const std::string post = WireWriter().PutStatus(own).PutRaw(addresses.bytes()).bytes();
  return all_gather.Run("tcp", post, [&](int other, const std::string& value) {
    WireReader reader(value);
    if (const Status status = reader.GetStatus(); !status.ok()) {
      return Status(status.code(), fmt::format("rank {}: {}", other, status.message()), {other});
    }
    for (Roster::Member& member :
         std::ranges::equal_range(roster.members, other, {}, &Roster::Member::task)) {
      member.tcp_address = reader.GetString();
    }
    return Status();
  });
}

}  // namespace

Result<Bootstrap> RunBootstrap(const StoreAllGather& all_gather,
                               std::span<Membership* const> memberships, int global_rank,
                               const std::string& store_host, const Settings& settings) {
  const int task = all_gather.task;
  const int tasks = all_gather.tasks;
  const std::string reached = NumericHost(store_host);
  const ProcessInfo own =
      OwnInfo(tasks, static_cast<int>(memberships.size()), global_rank, reached, settings);
  for (int device = 0; device < own.devices; ++device) {
    const Status listening = memberships[device]->Listen(own.UnixAddress(device)).status();
    if (!listening.ok()) return all_gather.CannotJoin(listening);
  }
  std::vector<ProcessInfo> infos(tasks);
  PLAIT_RETURN_IF_ERROR(all_gather.Run(
      StoreAllGather::kFirstRound, own.Encode(), [&](int other, const std::string& value) {
        Result<ProcessInfo> info = ProcessInfo::Decode(value, other);
        if (!info.ok()) return info.status();
        if (info->tasks != tasks) {
          return Status(
              Code::kMismatch,
              fmt::format("rank {} was started for a job of {}, but rank {} for one of {}", other,
                          info->tasks, task, tasks),
              {other});
        }
        infos[other] = *std::move(info);
        return Status();
      }));
  PLAIT_RETURN_IF_ERROR(TellClonesApart(all_gather, infos));

  Result<Roster> roster = DrawRoster(infos, settings);
  if (!roster.ok()) return roster.status();
  // All must agree on this, and each knows only its own quota.
  const double first_cores = CoresPerMember(infos, infos[0], std::nullopt);
  roster->crowded = first_cores < 1;
  roster->threads = ThreadsOf(infos[0], first_cores);
  const auto& members = roster->members;
  if (members.size() > 1 && std::ranges::any_of(members, [](const Roster::Member& member) {
        return member.host != 0 || member.transport == Transport::kTcp;
      })) {
    // On the store's host its name may mean loopback, or nothing. The others know better.
    const auto knows =
        std::ranges::find_if(infos, [](const ProcessInfo& it) { return !it.store_host.empty(); });
    const std::string& toward =
        own.store_host.empty() && knows != infos.end() ? knows->store_host : reached;
    PLAIT_RETURN_IF_ERROR(ShareTcpAddresses(all_gather, memberships, toward, settings, *roster));
  }
  const auto first = std::ranges::find(members, task, &Roster::Member::task) - members.begin();
  const double cores = CoresPerMember(infos, infos[task], CpuQuota());
  return Bootstrap{std::make_shared<Roster>(*std::move(roster)), static_cast<int>(first),
                   cores >= 1, ThreadsOf(own, cores)};
}

Result<Addresses> ListenAnew(Membership& membership, const std::string& tcp_host,
                             const Settings& settings) {
  Addresses addresses = {ProcessInfo{.name = Hex(SystemRandom().Bytes(12))}.UnixAddress(0), ""};
  PLAIT_RETURN_IF_ERROR(membership.Listen(addresses.unix_address).status());
  if (tcp_host.empty()) return addresses;
  PLAIT_TRY(addresses.tcp_address, ListenOnTcp(membership, tcp_host, settings));
  return addresses;
}

}  // namespace plait
