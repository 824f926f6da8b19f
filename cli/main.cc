// The `plait` command.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <filesystem>

#include "bench.h"
#include "bootstrap/placement.h"
#include "doctor.h"
#include "launch.h"
#include "plait/plait.h"
#include "status.h"
#include "trace.h"
#include "values.h"
#include "worker.h"

namespace plait::cli {
namespace {

constexpr int kUsageError = 2;

void AddRun(CLI::App& run, LaunchOptions& options) {
  run.add_option("-n,--ranks", options.ranks, "How many ranks to start")
      ->required()
      ->transform(Whole(1, kMostLocalRanks));
  run.add_flag("--keep-going", options.keep_going, "Leave the other ranks running when one fails");
  CLI::Option* respawn = run.add_flag("--respawn", options.respawn,
                                      "Start a rank that has failed again, to join the others")
                             ->disable_flag_override();
  run.add_option("--max-respawns", options.most_respawns,
                 "Of one rank in a row, until it lasts a minute (default: 10)")
      ->transform(Whole(1))
      ->needs(respawn);
  run.add_option("--respawn-delay", options.respawn_delay,
                 "Before the first in a row; it doubles up to 30 s (default: 0.1 s)")
      ->transform(TimeSpan(0, 3600))
      ->needs(respawn);
  run.add_flag_callback(
      "--as-gloo",
      [] {
        setenv("PLAIT_AS_GLOO", "1", 1);
        unsetenv("TORCH_DEVICE_BACKEND_AUTOLOAD");  // Or PyTorch might not load Plait at all.
      },
      "Give PyTorch programs Plait when they ask for \"gloo\"");
  run.prefix_command();
  run.footer("The options are followed by -- and the command that each rank runs.");
}

void AddBench(CLI::App& bench, BenchOptions& options, int& ranks) {
  bench.add_option("collective", options.collectives, "What to time: one, or several with commas")
      ->required()
      ->delimiter(',')
      ->transform(Word())
      ->check(CLI::IsMember(BenchCollectives()));
  bench
      .add_option("-n,--ranks", ranks,
                  "How many ranks to start (default 2; under a launcher, be one of its ranks)")
      ->transform(Whole(1, kMostLocalRanks));
  bench.add_option("--sizes", options.sizes, "Bytes of each rank's part, like 8,4K,1M")
      ->delimiter(',')
      ->allow_extra_args(false);
  bench.add_option("--algorithm", options.algorithm, "Force an algorithm");
  bench.add_option("--compress", options.compress, "Between hosts: bfloat16 or int8");
  bench.add_option("--seconds", options.seconds, "Time to spend on each size")
      ->transform(TimeSpan(0.001, 3600));
  bench.add_flag("--mapped", options.mapped,
                 "Use buffers that local peers map, as from plait.empty");
  bench.add_flag("--rewrite", options.rewrite, "Overwrite the input before each call");
  bench.add_flag("--json", options.json, "Print one JSON object a line");
}

int Bench(const BenchOptions& options, int ranks, std::vector<std::string> arguments) {
  constexpr const char* kIsRank = "PLAIT_BENCH_RANK";
  const Result<Placement> placement = Placement::FromEnvironment();
  const bool is_rank =
      std::getenv(kIsRank) != nullptr || (ranks == 0 && (!placement.ok() || placement->launched));
  Status status = CheckBench(options);
  const int code = status.ok() ? 1 : kUsageError;
  if (status.ok() && !is_rank) {
    setenv(kIsRank, "1", 1);
    arguments[0] = std::filesystem::read_symlink("/proc/self/exe");
    return Launch({.ranks = ranks == 0 ? 2 : ranks, .command = arguments, .prefix_output = false});
  }
  if (status.ok()) status = RunBench(options);
  if (status.ok()) return 0;
  fmt::print(stderr, "plait bench: {}\n", status.message());
  return code;
}

void AddWorker(CLI::App& worker, WorkerCommand& command) {
  WorkerOptions& options = command.server.worker;
  worker.add_option("--cluster", command.cluster, "The cluster's JSON file (default: $TF_CONFIG)");
  worker.add_option("--save-cluster", command.save_cluster,
                    "Where to write the cluster that a launcher has started");
  worker.add_option("--job", command.job, "This worker's job (default: worker)")
      ->transform(Trimmed());
  worker
      .add_option("--task", command.task,
                  "Its number in that job (default: its rank under a launcher, or 0)")
      ->transform(Whole(0));
  worker
      .add_option("--listen", command.listen,
                  "HOST:PORT (default: its address in the cluster, or a free port on loopback)")
      ->transform(Trimmed());
  worker
      .add_option("--devices", options.devices, "How many CPU devices, each a thread (default: 1)")
      ->transform(Whole());
  worker
      .add_option("--gpus", options.gpus, "How many of the GPUs that CUDA shows it (default: all)")
      ->transform(Whole());
  worker.add_option("--memory-limit", options.memory_limit, "For tensors, like 4G (default: all)")
      ->transform(Bytes());
  worker.add_option("--data-dir", options.data_dir, "The folder for checkpoints, made if absent");
  worker.add_option("--plugin", options.plugins, "A shared library that adds ops");
  // For a process that starts workers of its own.
  worker.add_option("--parent", command.parent)->group("");
  worker.add_option("--ready-fd", command.ready_fd)->group("");
  worker.footer("Anywhere but on loopback it needs PLAIT_TOKEN. SIGTERM stops it.");
}

int Report(const char* command, const Status& status) {
  if (status.ok()) return 0;
  fmt::print(stderr, "plait {}: {}\n", command, status.message());
  return status.code() == Code::kInvalidArgument ? kUsageError : 1;
}

int Main(int argc, char** argv) {
  CLI::App app("Runs and measures distributed tensor programs.", "plait");
  app.set_version_flag("--version", fmt::format("plait {}", Version()));
  app.require_subcommand(1);
  LaunchOptions launch;
  CLI::App& run = *app.add_subcommand("run", "Start the ranks of a job on this host");
  AddRun(run, launch);
  BenchOptions bench;
  int bench_ranks = 0;
  AddBench(*app.add_subcommand("bench", "Time a collective"), bench, bench_ranks);
  std::string address;
  CLI::App& status = *app.add_subcommand("status", "Show what ranks or workers are doing");
  status
      .add_option("address", address,
                  "A rank's, from a warning or from start-up under PLAIT_LOG=info; a worker's "
                  "HOST:PORT; or a cluster file")
      ->transform(Trimmed())
      ->required();
  WorkerCommand worker_command;
  CLI::App& worker = *app.add_subcommand("worker", "Serve ops and functions to clients");
  AddWorker(worker, worker_command);
  CLI::App& doctor = *app.add_subcommand("doctor", "Check this host, and say how to mend it");
  bool build = false;
  doctor.add_flag("--build", build, "Also compile the parts for PyTorch, ahead of their first use");
  CLI::App& merge = *app.add_subcommand("trace", "Read what PLAIT_TRACE has recorded")
                         ->require_subcommand(1)
                         ->add_subcommand("merge", "Make one timeline of a job's traces");
  std::vector<std::string> traces;
  std::string timeline = "timeline.json";
  merge.add_option("files", traces, "The traces, or their folder")->required();
  merge.add_option("-o,--output", timeline, "What to write (default: timeline.json)");

  // What follows "--" is the ranks' own, and must reach them without being parsed at all.
  const std::vector<std::string> arguments(argv, argv + argc);
  const auto dashes = std::ranges::find(arguments, "--");
  try {
    app.parse(static_cast<int>(dashes - arguments.begin()), argv);
    if (run.parsed()) {
      launch.command = run.remaining();
      if (dashes != arguments.end()) {
        launch.command.insert(launch.command.end(), dashes + (launch.command.empty() ? 1 : 0),
                              arguments.end());
      }
      if (launch.command.empty())
        throw CLI::RequiredError("A command, as in `plait run -n 2 -- python train.py`,");
      if (launch.command[0].starts_with('-')) throw CLI::ExtrasError({launch.command[0]});
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (doctor.parsed()) return Doctor(build);
  if (merge.parsed()) return Report("trace merge", MergeTraces(traces, timeline));
  if (status.parsed()) return Report("status", ShowStatus(address));
  if (worker.parsed()) return Report("worker", RunWorker(worker_command));
  return run.parsed() ? Launch(launch) : Bench(bench, bench_ranks, arguments);
}

}  // namespace
}  // namespace plait::cli

int main(int argc, char** argv) {
  try {
    return plait::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "plait: %s\n", error.what());
    return 1;
  }
}
