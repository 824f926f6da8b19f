// The MPI side of the comparison: `plait bench --json`, with MPI doing the work.
//
//   mpirun -n 2 mpi_peer COLLECTIVE[,...] SECONDS REWRITE BYTES...

#include <mpi.h>

#include <cstdio>
#include <sstream>
#include <string>
#include <vector>

#include "../cli/measure.h"
#include "../src/base/scratch.h"

namespace {

using plait::cli::Workload;

std::span<float> Floats(plait::Scratch& memory, std::size_t count) {
  return {reinterpret_cast<float*>(memory.Reserve(count * sizeof(float))), count};
}

std::function<void()> CallOf(std::string_view name, float* input, float* output, int count,
                             int rank, int ranks) {
  if (name == "all_reduce") {
    return [=] { MPI_Allreduce(MPI_IN_PLACE, input, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); };
  }
  if (name == "broadcast") return [=] { MPI_Bcast(input, count, MPI_FLOAT, 0, MPI_COMM_WORLD); };
  if (name == "all_gather") {
    return
        [=] { MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD); };
  }
  if (name == "reduce") {
    return [=] {
      MPI_Reduce(rank == 0 ? MPI_IN_PLACE : input, input, count, MPI_FLOAT, MPI_SUM, 0,
                 MPI_COMM_WORLD);
    };
  }
  if (name == "reduce_scatter") {
    return
        [=] { MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); };
  }
  if (name == "gather" || name == "scatter") {
    const auto move = name == "gather" ? MPI_Gather : MPI_Scatter;
    return [=] { move(input, count, MPI_FLOAT, output, count, MPI_FLOAT, 0, MPI_COMM_WORLD); };
  }
  if (name == "all_to_all") {
    return [=] { MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD); };
  }
  if (name == "send_recv") {
    return [=] {
      MPI_Sendrecv(input, count, MPI_FLOAT, (rank + 1) % ranks, 0, output, count, MPI_FLOAT,
                   (rank + ranks - 1) % ranks, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    };
  }
  return [] { MPI_Barrier(MPI_COMM_WORLD); };
}

void Time(const std::string& name, double seconds, bool rewrite, std::size_t bytes) {
  Workload work = {.collective = name};
  MPI_Comm_rank(MPI_COMM_WORLD, &work.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &work.ranks);
  const std::size_t count = bytes / sizeof(float);
  const Workload::Shape shape = Workload::ShapeOf(name, count, work.ranks);
  plait::Scratch input;
  plait::Scratch output;
  work.input = Floats(input, shape.input);
  work.output = Floats(output, shape.output);
  work.call = CallOf(name, work.input.data(), work.output.data(), static_cast<int>(count),
                     work.rank, work.ranks);
  work.barrier = [] { MPI_Barrier(MPI_COMM_WORLD); };
  work.largest = [](double value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  };

  const std::optional<plait::cli::Timing> timing = Measure(work, rewrite, seconds);
  if (!timing) {
    std::fprintf(stderr, "%s of %zu bytes gave a wrong result\n", name.c_str(), bytes);
    MPI_Abort(MPI_COMM_WORLD, 1);
  } else if (work.rank == 0) {
    std::printf(R"({"collective":"%s","bytes":%zu,"ranks":%d,"median_us":%.3f,"p99_us":%.3f})"
                "\n",
                name.c_str(), bytes, work.ranks, timing->median_us, timing->p99_us);
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  std::istringstream names(arguments[0]);
  for (std::string name; std::getline(names, name, ',');) {
    for (std::size_t i = 3; i < arguments.size(); ++i) {
      Time(name, std::stod(arguments[1]), arguments[2] == "1", std::stoul(arguments[i]));
    }
  }
  MPI_Finalize();
  return 0;
}
