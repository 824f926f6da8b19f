// The environments that each launcher's documentation promises.

#include "bootstrap/placement.h"

#include "bootstrap/store_location.h"
#include "node/variables.h"
#include "status_matchers.h"

namespace plait {
namespace {

Variables Also(Variables variables, const Variables& more) {
  for (const auto& [name, value] : more) variables[name] = value;
  return variables;
}

// What sbatch gives the script itself, and what srun adds for each task.
Variables Batch() {
  return {{"SLURM_JOB_ID", "4411"},
          {"SLURM_PROCID", "0"},
          {"SLURM_NTASKS", "16"},
          {"SLURM_JOB_NODELIST", "gpu[01-04]"}};
}
Variables Step() {
  return Also(Batch(), {{"SLURM_STEP_ID", "2"},
                        {"SLURM_PROCID", "5"},
                        {"SLURM_STEP_NUM_TASKS", "8"},
                        {"SLURM_STEP_NODELIST", "gpu[03-04]"}});
}

TEST(Placement, NeedsAllFourVariablesOrNone) {
  EXPECT_EQ(With<Placement>({})->size, 1);
  const auto status = [](const Variables& variables) {
    return With<Placement>(variables).status();
  };
  EXPECT_TRUE(
      FailedWith(status({{"RANK", "0"}}), Code::kInvalidArgument, {"WORLD_SIZE is not set"}));
  EXPECT_TRUE(
      FailedWith(status({{"WORLD_SIZE", "2"}}), Code::kInvalidArgument, {"RANK is not set"}));
  EXPECT_TRUE(FailedWith(status({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), Code::kInvalidArgument,
                         {"RANK is \"2\"", "0 to 1"}));
  EXPECT_TRUE(FailedWith(status({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_PORT", "99"}}),
                         Code::kInvalidArgument, {"MASTER_ADDR"}));
}

TEST(Placement, TheFirstOfSeveralNodesListensOnTcpWhateverItCallsItself) {
  const Variables job = {
      {"RANK", "0"}, {"WORLD_SIZE", "4"}, {"MASTER_ADDR", "localhost"}, {"MASTER_PORT", "9"}};
  EXPECT_EQ(With<Placement>(job)->socket_name, "9");
  EXPECT_EQ(With<Placement>(Also(job, {{"LOCAL_WORLD_SIZE", "2"}}))->socket_name, "");
}

TEST(Placement, ASlurmStepMeetsOnItsFirstNode) {
  const Placement own = *With<Placement>(Step());
  EXPECT_EQ(std::tie(own.rank, own.size, own.host, own.socket_name), std::tuple(5, 8, "gpu03", ""));
  EXPECT_EQ(With<Placement>(Also(Step(), {{"SLURM_PROCID", "0"}}))->port, own.port);
  for (const Variables& other :
       {Variables{{"SLURM_STEP_ID", "3"}}, Variables{{"SLURM_JOB_ID", "4412"}}}) {
    EXPECT_NE(With<Placement>(Also(Step(), other))->port, own.port);
  }
  EXPECT_EQ(With<Placement>(Also(Step(), {{"SLURM_STEP_NODELIST", "gpu03"}}))->socket_name,
            "slurm-4411.2");
  const Placement told =
      *With<Placement>(Also(Step(), {{"MASTER_ADDR", "[2001:db8::1]"}, {"MASTER_PORT", "99"}}));
  EXPECT_EQ(std::tie(told.host, told.port), std::tuple("2001:db8::1", 100));
  EXPECT_TRUE(FailedWith(With<Placement>(Also(Step(), {{"SLURM_STEP_NODELIST", "gpu[1"}})).status(),
                         Code::kInvalidArgument, {"SLURM_STEP_NODELIST is \"gpu[1\""}));
}

TEST(Placement, ABatchScriptOrAShellOfSallocIsAlone) {
  EXPECT_FALSE(With<Placement>(Batch())->launched);
  EXPECT_FALSE(With<Placement>(Also(Step(), {{"SLURM_STEP_ID", "4294967290"}}))->launched);
}

TEST(Placement, TheInnermostLauncherCounts) {
  const Variables master = Also(Step(), {{"MASTER_ADDR", "a"}, {"MASTER_PORT", "9"}});
  const auto rank = [&](const Variables& more) {
    return With<Placement>(Also(master, more))->rank;
  };
  EXPECT_EQ(rank({{"RANK", "1"}, {"WORLD_SIZE", "2"}}), 1);
  EXPECT_EQ(rank({{"OMPI_COMM_WORLD_RANK", "2"}, {"OMPI_COMM_WORLD_SIZE", "3"}}), 2);
  EXPECT_EQ(rank({{"PMI_RANK", "3"}, {"PMI_SIZE", "4"}, {"MPI_LOCALNRANKS", "1"}}), 3);
  EXPECT_EQ(With<Placement>(Also(Step(), {{"PMI_RANK", "5"}, {"PMI_SIZE", "8"}}))->host, "gpu03");
}

TEST(Placement, APodFindsTheFirstOfItsJob) {
  const Variables pod = {
      {"JOB_COMPLETION_INDEX", "12"}, {"HOSTNAME", "train-12"}, {"MASTER_ADDR", "train-0.train"}};
  EXPECT_TRUE(FailedWith(With<Placement>(pod).status(), Code::kInvalidArgument,
                         {"WORLD_SIZE", "completions"}));
  const Placement own = *With<Placement>(Also(pod, {{"WORLD_SIZE", "16"}}));
  EXPECT_EQ(std::tie(own.rank, own.size, own.host), std::tuple(12, 16, "train-0.train"));
}

TEST(NodeList, GivesItsFirstNode) {
  const std::vector<std::tuple<const char*, const char*, bool>> cases = {
      {"a", "a", false},
      {"node-7", "node-7", false},
      {"n[007]", "n007", false},
      {"a,b", "a", true},
      {"gpu[01-04,7],login", "gpu01", true},
      {"c[9,11-12]", "c9", true},
      {"x,y[1-2]", "x", true},
      {"r[1-2]-n[08-09]-ib", "r1-n08-ib", true}};
  for (const auto& [text, first, several] : cases) {
    const NodeList list = *NodeList::Parse(text);
    EXPECT_EQ(std::tie(list.first, list.several), std::tie(first, several)) << text;
  }
  for (const char* text : {"", ",a", "a[1", "a]", "a[[1]]"})
    EXPECT_FALSE(NodeList::Parse(text).ok()) << text;
}

TEST(StorePort, StaysInsidePlaitPorts) {
  EXPECT_EQ(StorePort(29501, {}), 29501);
  EXPECT_EQ(StorePort(5003, {.first_port = 5000, .last_port = 5009}), 5003);
  EXPECT_EQ(StorePort(29501, {.first_port = 5000, .last_port = 5002}), 5002);
  for (int wanted = 1; wanted < 100; ++wanted) {
    const int port = StorePort(wanted, {.first_port = 5000, .last_port = 5099});
    EXPECT_TRUE(port >= 5075 && port <= 5099) << port;
  }
}

}  // namespace
}  // namespace plait
