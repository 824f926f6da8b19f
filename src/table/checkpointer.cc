#include "table/checkpointer.h"

#include <fstream>
#include <sstream>

#include "base/event_loop.h"
#include "base/try.h"
#include "table/manifest.h"
#include "table/names.h"

namespace plait::table {
namespace {

Status OutOfTurn() { return Invalid("the request does not fit the checkpoint that is under way"); }

}  // namespace

Result<Json> Checkpointer::Serve(std::string_view action, const Json& request,
                                 std::uint64_t context) {
  if (action == "begin") return Begin(request, context);
  const bool current = job_ && request.at("id") == job_->id;
  if (action != "end") return current ? Continue(action, request) : OutOfTurn();
  if (current) End(request.at("outcome").get<std::string>());
  return Json();
}

Result<Json> Checkpointer::Begin(const Json& request, std::uint64_t context) {
  const std::string name = request.at("name");
  const std::uint64_t id = request.at("id");
  PLAIT_RETURN_IF_ERROR(CheckFileName("a checkpoint", name));
  if (job_) return Json{{"busy", true}};
  job_ = std::make_unique<Job>();
  job_->id = id;
  job_->context = context;
  if (!data_dir_.empty()) job_->folder = data_dir_ / name;
  return Json{{"busy", false}, {"data_dir", !data_dir_.empty()}};
}

Result<Json> Checkpointer::Continue(std::string_view action, const Json& request) {
  Job& job = *job_;
  if (job.folder.empty()) return Invalid("it was started without --data-dir");
  const bool fresh = !job.saver && !job.loader;
  const bool through = job.outcome && job.outcome->ready() && job.outcome->Wait().ok();
  if (action == "manifest") return ReadManifest();
  if (action == "poll" && job.outcome) return Poll();
  if (action == "prepare" && fresh) {
    job.saver.emplace(catalog_, job.folder, job.id, request.at("worker").get<std::uint64_t>());
    PLAIT_RETURN_IF_ERROR(job.saver->Prepare(request.at("names"), request.at("incremental")));
    const MutexLock lock(mutex_);
    cutting_ = job.id;
    return Json();
  }
  if (action == "write" && job.saver && !job.outcome) {
    job.saver->Freeze(job.progress);
    OpenGates();
    return Start([&job] { return job.saver->Write(job.progress); });
  }
  if (action == "commit" && job.saver && through) {
    PLAIT_RETURN_IF_ERROR(job.saver->Commit(request.at("manifest").get<std::string>()));
    return Json();
  }
  if (action == "load" && fresh) {
    job.loader.emplace(catalog_, job.folder, static_cast<std::int64_t>(job.id));
    return Start([&job, entries = request.at("entries")]() -> Result<Json> {
      PLAIT_RETURN_IF_ERROR(job.loader->Load(entries, job.progress));
      return Json();
    });
  }
  if (action == "swap" && job.loader && through) {
    job.loader->Swap();
    return Json();
  }
  return OutOfTurn();
}

// Gives null if there is none.
Result<Json> Checkpointer::ReadManifest() const {
  constexpr std::uintmax_t kLargest = 256 << 20;
  const std::filesystem::path path = job_->folder / kManifestFile;
  std::error_code error;
  const std::uintmax_t bytes = std::filesystem::file_size(path, error);
  if (error == std::errc::no_such_file_or_directory) return Json();
  if (error) return Invalid("cannot read {}: {}", path.string(), error.message());
  if (bytes > kLargest) return Invalid("{} is damaged: it has {} bytes", path.string(), bytes);
  const std::ifstream file(path);
  if (!file) return SystemError("cannot read " + path.string());
  std::ostringstream text;
  text << file.rdbuf();
  return DecodeManifest(text.view(), path.string());
}

Result<Json> Checkpointer::Start(std::function<Result<Json>()> work) {
  const auto promise = std::make_shared<Promise<Json>>();
  job_->outcome = promise->future();
  PLAIT_TRY(job_->thread, StartThread("plait-files", [promise, work = std::move(work)] {
              try {
                promise->Set(ReadingJson("the manifest is damaged", work));
              } catch (const std::bad_alloc&) {
                promise->Set(Status(Code::kResourceExhausted, "the worker ran out of memory"));
              }
            }));
  return Json();
}

Result<Json> Checkpointer::Poll() {
  const bool ended = job_->outcome->ready();
  Json news = {{"done", job_->progress.done.load()}, {"total", job_->progress.total.load()}};
  if (ended) {
    PLAIT_TRY(news["result"], job_->outcome->Wait());
  }
  return news;
}

Result<Json> Checkpointer::Cut(const Json& request, const HasEnded& has_ended) {
  const MutexLock lock(mutex_);
  if (cutting_ == 0 || request.at("id") != cutting_) return OutOfTurn();
  // What has ended by now is among what is reported below.
  std::vector<std::uint64_t> behind;
  for (const auto& [context, item] : request.at("targets").get<Marks>()) {
    if (!has_ended(context, item)) behind.push_back(context);
  }
  std::map<std::string, Marks> applied;
  for (Partition& partition : catalog_.partitions()) {
    partition.SetGate(request.at("limits").get<Marks>());
    partition.ReportApplied(applied);
  }
  return Json{{"applied", applied}, {"behind", behind}};
}

void Checkpointer::OpenGates() {
  const MutexLock lock(mutex_);
  if (std::exchange(cutting_, 0) == 0) return;
  for (Partition& partition : catalog_.partitions()) partition.SetGate(std::nullopt);
}

void Checkpointer::ForgetClient(std::uint64_t context) {
  if (job_ && job_->context == context) End();
}

void Checkpointer::End(std::string_view outcome) {
  if (!job_) return;
  OpenGates();
  job_->progress.given_up = true;
  if (job_->thread.joinable()) job_->thread.join();
  if (job_->saver && outcome == "saved") job_->saver->Keep();
  if (job_->saver && outcome == "unsaved") job_->saver->Discard();
  job_.reset();
}

}  // namespace plait::table
