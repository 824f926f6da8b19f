#include "plait/cluster_spec.h"

#include "status_matchers.h"

namespace plait {
namespace {

TEST(ClusterSpec, EveryWayOfSavingItReadsTheSame) {
  const decltype(ClusterSpec::jobs) expected = {{"ps", {{0, "[::1]:3"}}},
                                                {"worker", {{0, "a:1"}, {1, "b.c:2"}}}};
  for (
      const char* text : {
          R"({"worker": ["a:1", "b.c:2"], "ps": ["[::1]:3"]})",
          "\xEF\xBB\xBF {\r\n\t\"worker \" : [ \" a:1\",\r\n \"b.c:2 \" "
          "],\r\n\"ps\":[\"[::1]:3\"]}\r\n\r\n",
          R"({"worker": {"1": "b.c:2", "0": "grpc://a:1"}, /* one */ "ps": ["[::1]:3"], "none": []})",
          R"({"task": {"type": "ps", "index": 0}, "rpc_layer": "grpc",
               "cluster": {"worker": ["a:1", "b.c:2"], "ps": ["[::1]:3"]}})",
      }) {
    const Result<ClusterSpec> spec = ClusterSpec::Parse(text);
    ASSERT_OK(spec.status());
    EXPECT_EQ(spec->jobs, expected) << text;
  }
}

TEST(ClusterSpec, TfConfigSaysWhoseItIs) {
  const Result<ClusterSpec> spec = ClusterSpec::Parse(
      R"({"cluster": {"ps": ["a:1", "a:2"]}, "task": {"type": "ps", "index": "1"}})");
  EXPECT_EQ(*spec->AddressOf(spec->own_job, spec->own_task), "a:2");
  EXPECT_EQ(*ClusterSpec::Parse(R"({"cluster": ["a:1"]})")->AddressOf("cluster", 0), "a:1");
}

TEST(ClusterSpec, AWrongOneGetsItsLineAndCause) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"", "line 1", "unexpected end"},
      {"{\n\"w\": [\"a:1\",\n]}", "line 3", "unexpected ']'"},
      {"{\n\"w\": ['a:1']}", "line 2", "invalid literal"},
      {"[\"a:1\"]", "line 1", "expected jobs"},
      {"{\n\"w\": []}", "line 1", "no workers"},
      {"{\n\"w\": \"a:1\"}", "line 2", "must be a list"},
      {"{\"w\": [\n\"a:1\",\n2222\n]}", "line 3", "task 1 of \"w\": expected an address"},
      {"{\"w\": [\r\n\"a:1\",\r\n\"a\"]}", "line 3", "\"a\" is not an address"},
      {"{\"w\": [\"a:65536\"]}", "line 1", "up to 65535"},
      {"{\"w\": [\"a:0\"]}", "line 1", "port 0"},
      {"{\"w\": [\"a:1\"],\n\"p\": [\"a:1\"]}", "line ", "another task has that address"},
      {"{\"w\": [\"a:1\"],\n\"w\": [\"a:2\"]}", "line 2", "\"w\" is given twice"},
      {"{\"cluster\": {\n\"a/b\": [\"a:1\"]}}", "line 2", "is no job's name"},
      {"{\"w\": {\"first\": \"a:1\"}}", "line 1", "whole number"},
      {"{\"cluster\": {\"w\": [\"a:1\"]},\n\"task\": {\"index\": -1}}", "line 2", "index must be"},
      {std::string(100'000, '['), "line 1", "nests too deeply"},
      {std::string("\xFF\xFE{\0", 4), "line 1", "UTF-16"},
  };
  for (const auto& [text, line, cause] : cases) {
    EXPECT_TRUE(
        FailedWith(ClusterSpec::Parse(text).status(), Code::kInvalidArgument, {line, cause}))
        << text.substr(0, 80);
  }
}

}  // namespace
}  // namespace plait
