// State with a name: it belongs to its workers, outlives its clients, and is shared by all that ask
// for the name. Everything here is thread-safe, except for a TableBatch.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plait/cluster.h"
#include "plait/table_options.h"

namespace plait {

class NamedVariable {
 public:
  // Blocks. If the name is new, makes the variable of `initial` on that device. Otherwise it stays
  // as and where it is, and must have the type and shape of `initial`.
  static Result<NamedVariable> Open(const Cluster& cluster, const std::string& name,
                                    const Operand& initial, const OpOptions& options = {});

  // For any op on a variable. After its worker was lost and it was restored, this gives another.
  Handle handle() const;

  struct Impl;

 private:
  NamedVariable(Cluster cluster, std::shared_ptr<Impl> impl)
      : cluster_(std::move(cluster)), impl_(std::move(impl)) {}

  Cluster cluster_;
  std::shared_ptr<Impl> impl_;
};

// Rows of float32 by any 64-bit id, sharded over devices, with an optimiser beside them. A client's
// lookups and updates happen in its program's order.
class Table {
 public:
  // Blocks. It makes the table if the name is new.
  static Result<Table> Open(const Cluster& cluster, const std::string& name,
                            const TableOptions& options = {});

  const std::string& name() const;
  // All that apply to it, as they were when it was opened.
  const TableOptions& options() const;
  const std::vector<std::string>& devices() const;

  // These block, and come after this client's earlier updates.
  Result<std::uint64_t> size() const;
  Result<double> lr() const;
  Status set_lr(double lr) const;

  struct Impl;
  explicit Table(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}
  const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

enum class Pooling : std::uint8_t { kNone, kSum, kMean };

// Some ids of a table, as a tensor of any integer type.
//
// Without pooling they give a row each. With it they are in *bags*, which give a row each: those
// that start at `offsets`, or else the last of several axes, or else each id alone. `weights`, one
// for each id, go with kSum.
template <typename Reference>
struct FeatureOf {
  Table table;
  OperandOf<Reference> ids;
  Pooling pooling = Pooling::kNone;
  std::optional<OperandOf<Reference>> offsets;
  std::optional<OperandOf<Reference>> weights;
};

using Feature = FeatureOf<Handle>;
using Features = std::vector<Feature>;

enum class LookupMode : std::uint8_t {
  kTraining,
  kReadOnly,  // It adds no row, counts no sighting, and keeps no row from being forgotten.
};

// Each of these asks each device once, for all features and with the ids made unique. That is done
// on the device that `options` and the first ids choose, where the results are. An id without a
// row gives what its new row would be.
Result<Handles> Lookup(const Features& features, LookupMode mode = LookupMode::kTraining,
                       const OpOptions& options = {}, Site site = Site::Here());
// Takes a gradient for what Lookup gives each feature, and sums those of equal ids. The handle is
// empty, and is ready when all shards have applied it.
Result<Handle> Update(const Features& features, const Operands& gradients,
                      const OpOptions& options = {}, Site site = Site::Here());

// The same in a function.
Result<Symbols> Lookup(GraphBuilder& builder, const std::vector<FeatureOf<Symbol>>& features,
                       LookupMode mode = LookupMode::kTraining, const NodeOptions& options = {},
                       Site site = Site::Here());
Result<Symbol> Update(GraphBuilder& builder, const std::vector<FeatureOf<Symbol>>& features,
                      const Terms& gradients, const NodeOptions& options = {},
                      Site site = Site::Here());

// The same for a trainer whose ids, rows and gradients are in its own memory. It talks straight to
// the tables' devices.
class TableBatch {
 public:
  // The features must be of tensors, which it copies.
  static Result<TableBatch> Route(const Features& features);

  // Asks for the rows, and returns at once. Rows waits for them.
  void StartLookup(LookupMode mode = LookupMode::kTraining, std::optional<Duration> timeout = {},
                   Site site = Site::Here()) const;
  Result<std::vector<Tensor>> Rows() const;
  // Does not wait either. It gives an empty handle for each device.
  Result<Handles> Update(const std::vector<Tensor>& gradients, std::optional<Duration> timeout = {},
                         Site site = Site::Here()) const;

  struct Impl;

 private:
  explicit TableBatch(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<Impl> impl_;
};

}  // namespace plait
