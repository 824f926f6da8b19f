// Tables and named variables through the C++ API, on workers that are threads.

#include "plait/table.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <numeric>
#include <set>
#include <thread>

#include "status_matchers.h"

namespace plait {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<float> FloatsOf(const Handle& handle) {
  const Result<Tensor> tensor = handle.Fetch().Wait();
  if (!tensor.ok()) ADD_FAILURE() << tensor.status().ToString();
  if (!tensor.ok()) return {};
  return {tensor->elements<float>().begin(), tensor->elements<float>().end()};
}

class TableTest : public testing::Test {
 protected:
  ~TableTest() override {
    cluster.Close();
    std::error_code gone;
    std::filesystem::remove_all(folder, gone);
  }

  Tensor Gradient(std::size_t rows) {
    minus_ones.resize(rows, -1);
    return {minus_ones.data(), DType::kFloat32, {static_cast<std::int64_t>(rows), 1}};
  }

  std::vector<float> minus_ones;
  const std::string folder = testing::TempDir() + "plait-tables-" + std::to_string(getpid());
  const Cluster cluster = *Cluster::InProcess({{"ps", 2}}, {.devices = 2, .data_dir = folder});
  const Table table = *Table::Open(cluster, "t", {.width = 1, .lr = 1, .init_scale = 0});
};

TEST_F(TableTest, OpsFunctionsAndBatchesShareOneTable) {
  const std::vector<std::int64_t> ids = {7, INT64_MIN, 7};
  const Features features = {{table, Tensor::Of(ids)}};
  ASSERT_OK(Update(features, {Gradient(3)}).status());

  GraphBuilder builder("step");
  const std::vector<FeatureOf<Symbol>> traced = {{table, builder.Argument({DType::kInt64})}};
  ASSERT_OK(Update(builder, traced, {Gradient(3)}).status());
  const Result<Function> step = builder.Finish({(*Lookup(builder, traced))[0]});
  ASSERT_OK(step.status());
  EXPECT_THAT(FloatsOf(cluster.Call(*step, {Tensor::Of(ids)}).results()[0]), ElementsAre(4, 2, 4));

  const TableBatch batch = *TableBatch::Route(features);
  ASSERT_OK(batch.Update({Gradient(3)}).status());
  batch.StartLookup();
  EXPECT_EQ((*batch.Rows())[0].elements<float>()[1], 3);
  EXPECT_THAT(FloatsOf((*Lookup(features))[0]), ElementsAre(6, 3, 6));
  EXPECT_EQ(*table.size(), 2);
}

TEST_F(TableTest, ANamedVariableIsRestoredInPlace) {
  const std::vector<float> initial = {1, 2};
  const NamedVariable bias = *NamedVariable::Open(cluster, "bias", Tensor::Of(initial));
  const Handle handle = bias.handle();
  ASSERT_OK(cluster.Save("c"));
  ASSERT_OK(cluster.Run("assign", {handle, 5.0}).Ready().Wait());
  ASSERT_OK(cluster.Restore("c"));
  EXPECT_THAT(FloatsOf(handle), ElementsAre(1, 2));
  EXPECT_THAT(Table::Open(cluster, "bias", {.width = 2}).status().ToString(),
              HasSubstr("it is a variable of float32 (2,)"));
}

TEST_F(TableTest, ASaveBesideUpdatesHasEachWhollyOrNotAtAll) {
  std::vector<std::int64_t> ids(500);
  std::iota(ids.begin(), ids.end(), 0);
  const Features features = {{table, Tensor::Of(ids)}};
  std::atomic<bool> stop{false};
  std::thread trainer([&, gradient = Gradient(ids.size())] {
    const TableBatch batch = *TableBatch::Route(features);
    while (!stop) EXPECT_OK(batch.Update({gradient})->back().Ready().Wait());
  });
  for (int n = 0; n < 8; ++n) EXPECT_OK(cluster.Save(std::to_string(n), {.incremental = true}));
  stop = true;
  trainer.join();
  for (int n = 0; n < 8; ++n) {
    ASSERT_OK(cluster.Restore(std::to_string(n)));
    const std::vector<float> rows = FloatsOf((*Lookup(features, LookupMode::kReadOnly))[0]);
    EXPECT_EQ(std::set(rows.begin(), rows.end()).size(), 1);
  }
}

TEST_F(TableTest, MalformedOpsAreRefused) {
  const std::vector<std::int64_t> numbers = {1LL << 50, 1LL << 50};
  const Tensor wild = Tensor::Of(numbers);
  const Attributes plan = {{"plan", Ints{1, 1, 1, 1, 0, 1, 0, 0, 0, 0, 0}}, {"outputs", 1}};
  const std::vector<std::int64_t> one = {0};
  const auto error = [](const Handle& it) { return it.Ready().Wait().ToString(); };
  EXPECT_THAT(error(cluster.Run("table_combine", {wild, Gradient(1), Tensor::Of(one)}, plan)),
              HasSubstr("the places are not those of these ids"));
  EXPECT_THAT(error(cluster.Run("table_route", {wild}, {{"plan", Ints{1, 9}}, {"outputs", 2}})),
              HasSubstr("its plan is malformed"));
  const Attributes shard = {{"tables", "t"}, {"shards", Ints{0, 0, 4, 1, 0}}, {"read_only", true}};
  EXPECT_THAT(error(cluster.Run("table_lookup", {wild}, shard)), HasSubstr("the ids do not fit"));
  for (const char* request :
       {"", "[]", R"({"do": "swap", "id": 1})", R"({"do": "create", "name": "x",
       "shards": [3], "spec": {"devices": []}})"}) {
    EXPECT_THAT(error(cluster.Run("shared_state", {}, {{"request", request}})),
                HasSubstr("request"));
  }
}

}  // namespace
}  // namespace plait
