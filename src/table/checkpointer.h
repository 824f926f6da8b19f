// A worker's side of the one save or restore that may be under way, which a client leads.
//
// None of its requests waits long. The files are written or read on a thread, and the client polls.
#pragma once

#include <thread>

#include "table/loader.h"
#include "table/saver.h"

namespace plait::table {

// Cut may be called from any thread, and the rest from one at a time.
class Checkpointer {
 public:
  // Whether that item of that context has ended here, or the context has.
  using HasEnded = std::function<bool(std::uint64_t context, std::uint64_t item)>;

  Checkpointer(Catalog& catalog, std::filesystem::path data_dir)
      : catalog_(catalog), data_dir_(std::move(data_dir)) {}
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;
  ~Checkpointer() { End(); }

  Result<Json> Serve(std::string_view action, const Json& request, std::uint64_t context);
  // Sets the gates to the request's "limits". Gives what has been "applied", and the contexts that
  // are "behind" their "targets".
  Result<Json> Cut(const Json& request, const HasEnded& has_ended);
  void ForgetClient(std::uint64_t context);

 private:
  struct Job {
    std::uint64_t id = 0;
    std::uint64_t context = 0;
    std::filesystem::path folder;  // Empty without a data folder.
    std::optional<Saver> saver;
    std::optional<Loader> loader;
    Progress progress;
    std::thread thread;
    std::optional<Future<Json>> outcome;
  };

  Result<Json> Begin(const Json& request, std::uint64_t context);
  Result<Json> Continue(std::string_view action, const Json& request);
  Result<Json> ReadManifest() const;
  Result<Json> Start(std::function<Result<Json>()> work);
  Result<Json> Poll();
  void OpenGates();
  // The client says whether a save has been committed by all workers, by none, or that is unknown.
  void End(std::string_view outcome = "unknown");

  Catalog& catalog_;
  const std::filesystem::path data_dir_;
  std::unique_ptr<Job> job_;
  Mutex mutex_;                                         // Held while the gates are set.
  std::uint64_t cutting_ PLAIT_GUARDED_BY(mutex_) = 0;  // The save that may set them.
};

}  // namespace plait::table
