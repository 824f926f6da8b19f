#include "traits.h"

#include <algorithm>

namespace plait::remote {
namespace {

// Those that the schema and the tags do not give away.
constexpr std::string_view kLocal[] = {"_assert_tensor_metadata",
                                       "_fused_sdp_choice",
                                       "_has_same_storage_numel",
                                       "_new_zeros_with_same_feature_meta",
                                       "_unsafe_view",
                                       "dense_dim",
                                       "is_coalesced",
                                       "is_pinned",
                                       "is_same_size",
                                       "is_set_to",
                                       "lift",
                                       "sparse_dim",
                                       "unsafe_split",
                                       "unsafe_split_with_sizes"};
constexpr std::string_view kUpdateStatistics[] = {"batch_norm_update_stats", "native_batch_norm"};
constexpr std::string_view kSwitches[] = {"dropout", "dropout_p", "train", "training"};
constexpr std::string_view kOverwrite[] = {"_foreach_copy_", "_foreach_zero_", "bernoulli_",
                                           "copy_",          "fill_",          "normal_",
                                           "random_",        "uniform_",       "zero_"};
constexpr std::string_view kCastInside[] = {
    "_transformer_encoder_layer_fwd", "_trilinear",  "affine_grid_generator",
    "affine_grid_generator_backward", "linalg_pinv", "linalg_polar"};

template <std::size_t kCount>
bool Among(std::string_view name, const std::string_view (&names)[kCount]) {
  return std::ranges::find(names, name) != std::end(names);
}

bool Writes(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

}  // namespace

Traits::Traits(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view name = std::string_view(schema.name()).substr(schema.name().find(':') + 2);
  const auto& arguments = schema.arguments();
  for (int index = 0; const c10::Argument& argument : arguments) {
    if (Writes(argument)) writes.push_back(index);
    if (Among(name, kUpdateStatistics) && argument.name().starts_with("running_")) {
      hidden_writes.push_back(index);
    }
    if (Among(argument.name(), kSwitches)) switches.push_back(index);
    if (argument.name() == "batch_sizes") lengths = index;
    if (argument.name() == "device") device = index;
    if (argument.name() == "generator") generator = index;
    ++index;
  }
  local = op.hasTag(at::Tag::inplace_view) || (Among(name, kLocal) && writes.empty());
  for (const c10::Argument& result : schema.returns()) {
    local |= result.alias_info() != nullptr && !Writes(result);
    const auto same = std::ranges::find_if(writes, [&](int index) {
      return Writes(result) && *arguments[index].alias_info() == *result.alias_info();
    });
    aliases.push_back(same == writes.end() ? -1 : *same);
  }
  draws = generator >= 0 || op.hasTag(at::Tag::nondeterministic_seeded);
  ignores_numbers =
      op.hasTag(at::Tag::pointwise) || name.starts_with("_foreach_") || name.starts_with("fill");
  casts_inside = Among(name, kCastInside);
  overwrites = Among(name, kOverwrite);
}

bool Traits::Active(const c10::IValue* arguments) const {
  return std::ranges::all_of(switches, [&](int index) {
    return !arguments[index].isScalar() || arguments[index].toScalar().toDouble() != 0;
  });
}

}  // namespace plait::remote
