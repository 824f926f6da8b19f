#include "table/config.h"

#include <array>
#include <cmath>

#include "base/try.h"
#include "table/json.h"

namespace plait {
namespace {

constexpr std::array<std::string_view, 5> kOptimizers = {"sgd", "adagrad", "rowwise_adagrad",
                                                         "adam", "ftrl"};

}  // namespace

std::string_view Name(Optimizer optimizer) { return NameOf(optimizer, kOptimizers); }

Result<Optimizer> ParseOptimizer(std::string_view name) {
  return Choose<Optimizer>("the optimizer", name, kOptimizers);
}

namespace table {
namespace {

template <typename T>
struct Field {
  const char* name;
  T Config::* value;
  std::optional<T> TableOptions::* option;
  T least;
  T most;
};

constexpr double kLarge = 1e30;
constexpr double kBelowOne = 0.999999999;

constexpr std::array<Field<std::int64_t>, 5> kWholes = {{
    {"width", &Config::width, &TableOptions::width, 1, kWidest},
    {"seed", &Config::seed, &TableOptions::seed, INT64_MIN, INT64_MAX},
    {"admit_after", &Config::admit_after, &TableOptions::admit_after, 1, 1'000'000'000},
    {"forget_after", &Config::forget_after, &TableOptions::forget_after, 0, 100'000'000},
    {"trainers", &Config::trainers, &TableOptions::trainers, 1, 65'536},
}};
constexpr std::array<Field<double>, 8> kReals = {{
    {"lr", &Config::lr, &TableOptions::lr, 0, kLarge},
    {"init_scale", &Config::init_scale, &TableOptions::init_scale, 0, kLarge},
    {"eps", &Config::eps, &TableOptions::eps, 1 / kLarge, kLarge},
    {"initial_accumulator", &Config::initial_accumulator, &TableOptions::initial_accumulator, 0,
     kLarge},
    {"beta1", &Config::beta1, &TableOptions::beta1, 0, kBelowOne},
    {"beta2", &Config::beta2, &TableOptions::beta2, 0, kBelowOne},
    {"l1", &Config::l1, &TableOptions::l1, 0, kLarge},
    {"l2", &Config::l2, &TableOptions::l2, 0, kLarge},
}};

template <typename Visit>
void ForEachField(Visit visit) {
  for (const auto& field : kWholes) visit(field);
  for (const auto& field : kReals) visit(field);
}

template <typename T>
Status CheckField(const Field<T>& field, T value) {
  if (value >= field.least && value <= field.most) return {};
  return Invalid("{} is {}, but must be from {} to {}", field.name, value, field.least, field.most);
}

// An option that the optimiser has no use for would be ignored in silence.
bool Applies(std::string_view field, Optimizer optimizer) {
  using enum Optimizer;
  if (field == "beta1" || field == "beta2") return optimizer == kAdam;
  if (field == "l1" || field == "l2") return optimizer == kFtrl;
  if (field == "eps") return optimizer != kSgd && optimizer != kFtrl;
  return field != "initial_accumulator" || (optimizer != kSgd && optimizer != kAdam);
}

}  // namespace

Result<Config> Config::From(const Json& given) {
  Config config;
  PLAIT_TRY(config.optimizer, ParseOptimizer(given.value("optimizer", "sgd")));
  if (config.optimizer == Optimizer::kAdagrad) config.eps = 1e-10;
  if (config.optimizer == Optimizer::kFtrl) config.initial_accumulator = 0.1;
  if (!given.contains("width")) return Invalid("it does not exist, and a new one needs a width");
  Status status;
  ForEachField([&]<typename T>(const Field<T>& field) {
    if (!status.ok() || !given.contains(field.name)) return;
    given.at(field.name).get_to(config.*field.value);
    status = Applies(field.name, config.optimizer)
                 ? CheckField(field, config.*field.value)
                 : Invalid("the optimizer {} has no {}", Name(config.optimizer), field.name);
  });
  PLAIT_RETURN_IF_ERROR(status);
  return config;
}

TableOptions Config::ToOptions() const {
  TableOptions options = {.optimizer = optimizer};
  ForEachField([&](const auto& field) {
    if (Applies(field.name, optimizer)) options.*field.option = this->*field.value;
  });
  return options;
}

Json Config::ToJson() const { return table::ToJson(ToOptions()); }

Json ToJson(const TableOptions& options) {
  Json json = Json::object();
  if (options.optimizer) json["optimizer"] = Name(*options.optimizer);
  ForEachField([&](const auto& field) {
    if (options.*field.option) json[field.name] = *(options.*field.option);
  });
  return json;
}

Status CheckRate(double lr) { return CheckField(kReals[0], lr); }

}  // namespace table
}  // namespace plait
