#include "collective/join.h"

#include <unistd.h>

#include <thread>

#include "base/log.h"
#include "base/try.h"
#include "base/wording.h"
#include "bootstrap/launcher_report.h"
#include "collective/epoch.h"
#include "membership/applicant.h"
#include "node/host.h"
#include "transport/socket_address.h"

namespace plait {
namespace {

// For when those who had the doors have just gone, and others have yet to take them.
constexpr Duration kTimeToFindDoor = std::chrono::seconds(5);
constexpr Duration kBetweenKnocks = std::chrono::milliseconds(50);

class Newcomer {
 public:
  Newcomer(std::shared_ptr<Node> node, const Settings& settings, const InitOptions& options)
      : node_(std::move(node)), settings_(settings), options_(options) {}

  // Null if it is worth knocking again. Then `setback` says what has happened.
  Result<std::shared_ptr<Group::Impl>> Visit(std::span<const std::string> doors) {
    const std::vector<std::string> resolved = Resolve(doors);
    if (resolved.empty()) return std::shared_ptr<Group::Impl>();
    const auto applicant = node_->Make<Applicant>(node_->platform(), DoorTerms(settings_));
    const Result<Applicant::Answer> answer = OnNode([&] { return applicant->Knock(resolved); });
    if (!answer.ok()) return Setback(answer.status());
    member_ = answer->welcome.member;

    PLAIT_TRY(const std::shared_ptr<Runtime> runtime, Runtime::Create());
    PLAIT_TRY(const Card card, ListenFor(*answer, runtime->membership()));
    Log(LogLevel::kInfo, "waiting at {} to be admitted", member_);
    const Result<Applicant::Admission> admission = OnNode([&] { return applicant->Apply(card); });
    last_answer_ = SystemClock().Now();
    if (!admission.ok()) return Setback(admission.status());
    return Enter(runtime, *admission);
  }

  Status CheckPatience() {
    const Duration waited = SystemClock().Now() - start_;
    if (options_.interrupted && options_.interrupted()) return {Code::kCancelled, "interrupted"};
    const auto state = [&] {
      return member_.empty()
                 ? "no member has answered"
                 : fmt::format("{} has answered, but the members have not called grow()", member_);
    };
    if (waited >= options_.timeout)
      return {Code::kDeadlineExceeded,
              fmt::format("after {:g} s, {}", Seconds(options_.timeout), state())};
    if (waited >= settings_.stall_warning && !std::exchange(warned_, true)) {
      Log(LogLevel::kWarning, "this process has waited {:g} s to join: {}",
          Seconds(settings_.stall_warning), state());
    }
    return {};
  }

  bool answered() const { return !member_.empty(); }
  Duration unanswered_for() const { return SystemClock().Now() - last_answer_; }
  const Status& setback() const { return setback_; }

 private:
  // The node's thread must not wait for a name.
  std::vector<std::string> Resolve(std::span<const std::string> doors) {
    std::vector<std::string> resolved;
    for (const std::string& door : doors) {
      const Result<SocketAddress> address = SocketAddress::Parse(door);
      address.ok() ? resolved.push_back(address->ToString()) : void(setback_ = address.status());
    }
    return resolved;
  }

  Result<std::shared_ptr<Group::Impl>> Setback(const Status& why) {
    if (why.code() != Code::kUnavailable) return why;
    setback_ = why;
    return std::shared_ptr<Group::Impl>();
  }

  template <typename T>
  Status Await(const Future<T>& future) {
    while (!future.WaitFor(std::chrono::milliseconds(20))) PLAIT_RETURN_IF_ERROR(CheckPatience());
    return {};
  }

  template <typename Begin>
  auto OnNode(Begin begin) -> std::decay_t<decltype(begin().Wait())> {
    std::optional<decltype(begin())> future;
    node_->platform().scheduler.Run([&] { future = begin(); });
    PLAIT_RETURN_IF_ERROR(Await(future.value()));
    return future.value().Wait();
  }

  Result<Card> ListenFor(const Applicant::Answer& answer, Membership& membership) const {
    const Welcome& welcome = answer.welcome;
    if (welcome.tls != (settings_.tls != nullptr)) {
      return Status(
          Code::kMismatch,
          fmt::format("{} TLS and {} does not: set PLAIT_TLS_CA and the rest on all or on none",
                      welcome.tls ? "the job uses" : "this process uses",
                      welcome.tls ? "this process" : "the job"));
    }
    const bool by_unix = answer.door.starts_with("unix:");
    const std::string host_id = by_unix ? welcome.host_id : HostIdWith(HostId(), HashOfAddresses());
    const bool ucx = settings_.transport == Transport::kUcx;
    const Reach needed = host_id != welcome.host_id                      ? Reach::kOutward
                         : ucx || settings_.transport == Transport::kTcp ? Reach::kLoopback
                                                                         : Reach::kUnix;
    const Reach reach = std::max(needed, welcome.reach);
    if (reach == Reach::kOutward && settings_.transport == Transport::kShm)
      return Invalid("this process has PLAIT_TRANSPORT=shm, but with it the job spans hosts");
    PLAIT_TRY(const SocketAddress door, SocketAddress::Parse(answer.door));
    const bool spans = welcome.reach == Reach::kOutward;
    PLAIT_TRY(const std::string host,
              HostFor(reach, "", spans || by_unix ? welcome.tcp_host : door.host(), settings_));
    PLAIT_TRY(const Addresses own, ListenAnew(membership, host, settings_));
    // As at start-up, UCX takes all links only on a single host.
    const Transport transport = !ucx                       ? settings_.transport
                                : reach == Reach::kOutward ? Transport::kAuto
                                                           : Transport::kTcp;
    return Card{{.host_name = HostName(),
                 .pid = getpid(),
                 .transport = transport,
                 .unix_address = own.unix_address,
                 .tcp_address = own.tcp_address,
                 .ucx = ucx,
                 .host_id = host_id},
                reach};
  }

  Result<std::shared_ptr<Group::Impl>> Enter(const std::shared_ptr<Runtime>& runtime,
                                             const Applicant::Admission& admission) {
    const Roster& roster = *admission.survivors.roster;
    InitOptions options = options_;
    options.name = admission.group;
    PLAIT_TRY(std::shared_ptr<Group::Impl> member,
              EnterEpoch(runtime, admission.survivors, settings_, options, !roster.crowded,
                         settings_.threads > 0 ? settings_.threads : roster.threads));
    ReportAdmission();
    if (!settings_.doors.empty()) PLAIT_RETURN_IF_ERROR(member->OpenDoor(true).status());
    start_ = SystemClock().Now();
    warned_ = true;  // The call warns for itself.
    GreetEpoch(*member, [this](const Future<>& greeted) { return Await(greeted); });
    return member;
  }

  const std::shared_ptr<Node> node_;
  const Settings& settings_;
  const InitOptions& options_;
  TimePoint start_ = SystemClock().Now();
  TimePoint last_answer_ = start_;
  std::string member_;  // The last that has answered.
  Status setback_;
  bool warned_ = false;
};

}  // namespace

Result<std::shared_ptr<Group::Impl>> JoinAt(std::span<const std::string> doors, bool insist,
                                            const Settings& settings, const InitOptions& options) {
  PLAIT_RETURN_IF_ERROR(CheckGuarded(doors, settings));
  PLAIT_TRY(std::shared_ptr<Node> node, Node::OfThisProcess());
  for (Newcomer newcomer(std::move(node), settings, options);;) {
    PLAIT_TRY(std::shared_ptr<Group::Impl> member, newcomer.Visit(doors));
    if (member || (!insist && !newcomer.answered())) return member;
    if (newcomer.unanswered_for() >= kTimeToFindDoor) {
      return Status(
          Code::kUnavailable,
          fmt::format("no member answers{}, so the job may have ended: {}",
                      newcomer.answered() ? " any more" : "", newcomer.setback().message()));
    }
    PLAIT_RETURN_IF_ERROR(newcomer.CheckPatience());
    std::this_thread::sleep_for(std::min(newcomer.unanswered_for(), kBetweenKnocks));
  }
}

}  // namespace plait
