#include "plait/cluster_spec.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "base/fd.h"
#include "base/try.h"
#include "base/wording.h"
#include "remote/protocol/address.h"
#include "tensor/device_name.h"

#include "base/number.h"

namespace plait {
namespace {

using Json = nlohmann::json;

constexpr std::size_t kLongestFile = 16 << 20;
constexpr int kDeepest = 32;

// Counts the lines that the parser has taken in, up to the last thing that was not white space.
struct Cursor {
  // NOLINTBEGIN(readability-identifier-naming): what an iterator must have.
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = const char&;
  // NOLINTEND(readability-identifier-naming)

  const char& operator*() const { return *at; }
  bool operator==(const Cursor& other) const { return at == other.at; }
  Cursor& operator++() {
    if (*at == '\n') ++line;
    if (static_cast<unsigned char>(*at++) > ' ') *seen = line;
    return *this;
  }

  const char* at;
  int* seen;
  int line = 1;
};

// A document, and the line of each value by its JSON pointer.
class Document {
 public:
  Status Parse(std::string_view text) {
    int line = 1;
    std::vector<std::pair<Json::json_pointer, int>> open;  // With the next index; -1 in an object.
    std::string key;
    const auto note = [&](int depth, Json::parse_event_t event, Json& parsed) {
      using Event = Json::parse_event_t;
      if (depth > kDeepest) throw std::invalid_argument("it nests too deeply");
      if (event == Event::key) {
        key = parsed;
      } else if (event == Event::object_end || event == Event::array_end) {
        open.pop_back();
      } else {
        Json::json_pointer path;
        if (!open.empty()) {
          auto& [parent, next] = open.back();
          path = parent / (next < 0 ? key : std::to_string(next++));
        }
        if (!lines_.emplace(path.to_string(), line).second) {
          throw std::invalid_argument(fmt::format("\"{}\" is given twice", key));
        }
        if (event != Event::value) open.emplace_back(path, event == Event::array_start ? 0 : -1);
      }
      return true;
    };
    try {
      root = Json::parse(Cursor{text.begin(), &line}, Cursor{text.end(), &line}, note, true, true);
    } catch (const std::exception& error) {
      const std::string_view what = error.what();
      const std::size_t dash = what.find(" - ");
      return Invalid("line {}: {}", line,
                     dash == std::string_view::npos ? what : what.substr(dash + 3));
    }
    return {};
  }

  Status Wrong(const Json::json_pointer& path, std::string_view why) const {
    return Invalid("line {}: {}", lines_.at(path.to_string()), why);
  }

  Json root;

 private:
  std::map<std::string, int> lines_;
};

Status ReadJobs(const Document& document, const Json::json_pointer& path, ClusterSpec& spec) {
  const Json& jobs = document.root[path];
  if (!jobs.is_object()) {
    return document.Wrong(path, R"(expected jobs, like {"worker": ["localhost:2222"]})");
  }
  std::set<std::string> taken;
  for (const auto& entry : jobs.items()) {
    const std::string job(Trim(entry.key()));
    const Json::json_pointer at = path / entry.key();
    if (!IsJobName(job)) {
      return document.Wrong(at, fmt::format("\"{}\" is no job's name, which has letters, digits, "
                                            "_, - and .",
                                            job));
    }
    if (!entry.value().is_structured()) {
      return document.Wrong(at, fmt::format("the job \"{}\" must be a list of addresses", job));
    }
    for (const auto& item : entry.value().items()) {
      const auto wrong = [&](std::string_view why) {
        return document.Wrong(at / item.key(),
                              fmt::format("task {} of \"{}\": {}", item.key(), job, why));
      };
      const std::optional<int> task = ParseNumber(item.key(), 0);
      if (!task) return wrong("a task's number is a whole number from 0 on");
      if (!item.value().is_string()) return wrong(R"(expected an address, like "localhost:2222")");
      const Result<eager::Address> address =
          eager::Address::Parse(Trim(item.value().get<std::string>()));
      if (!address.ok()) return wrong(address.status().message());
      if (address->port == 0) return wrong("a client cannot reach port 0");
      if (!taken.insert(address->ToString()).second) return wrong("another task has that address");
      if (!spec.jobs[job].emplace(*task, address->ToString()).second)
        return wrong("it is given twice");
    }
  }
  return taken.empty() ? document.Wrong(path, "the cluster has no workers") : Status();
}

}  // namespace

Result<ClusterSpec> ClusterSpec::Parse(std::string_view json) {
  if (json.starts_with("\xFF\xFE") || json.starts_with("\xFE\xFF") ||
      json.substr(0, 4).find('\0') != std::string_view::npos) {
    return Invalid("line 1: it is in UTF-16, but must be saved as UTF-8");
  }
  Document document;
  PLAIT_RETURN_IF_ERROR(document.Parse(json));
  const Json& root = document.root;
  // A job could be named "cluster", but its tasks would be addresses.
  const bool wrapped = root.contains("cluster") && root["cluster"].is_object() &&
                       std::ranges::none_of(root["cluster"], &Json::is_string);
  ClusterSpec spec;
  PLAIT_RETURN_IF_ERROR(ReadJobs(document, Json::json_pointer(wrapped ? "/cluster" : ""), spec));
  if (!wrapped || !root.contains("task")) return spec;
  const Json& task = root["task"];
  const auto text_of = [&](const char* key) {
    return task[key].is_string() ? std::string(Trim(task[key].get<std::string>()))
                                 : task[key].dump();
  };
  if (task.contains("type")) spec.own_job = text_of("type");
  if (task.contains("index")) spec.own_task = ParseNumber(text_of("index"), 0).value_or(-1);
  if (task.contains("type") && !IsJobName(spec.own_job)) {
    return document.Wrong(Json::json_pointer("/task/type"), "the task's type is no job's name");
  }
  if (task.contains("index") && spec.own_task < 0) {
    return document.Wrong(Json::json_pointer("/task/index"),
                          "the task's index must be a whole number from 0 on");
  }
  return spec;
}

Result<ClusterSpec> ClusterSpec::Read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kLongestFile + 1, '\0');
  if (file) file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) {
    return Invalid("{}", SystemError("cannot read the cluster file " + path).message());
  }
  text.resize(file.gcount());
  Result<ClusterSpec> spec =
      text.size() > kLongestFile ? Invalid("it is longer than the limit of 16 MiB") : Parse(text);
  return spec.ok() ? spec : spec.status().WithContext(path);
}

Result<std::string> ClusterSpec::AddressOf(const std::string& job, int task) const {
  const auto tasks = jobs.find(job);
  if (tasks == jobs.end()) {
    std::vector<std::string_view> names;
    names.reserve(jobs.size());
    for (const auto& [name, addresses] : jobs) names.emplace_back(name);
    return NotOneOf("the job", job, names);
  }
  const auto address = tasks->second.find(task);
  if (address != tasks->second.end()) return address->second;
  return Invalid("the job \"{}\" has no task {}: its last is {}", job, task,
                 tasks->second.empty() ? -1 : tasks->second.rbegin()->first);
}

}  // namespace plait
