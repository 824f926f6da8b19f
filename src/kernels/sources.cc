// Ops that make a tensor from little or nothing: identity, cast, fill and random numbers.

#include <cmath>
#include <numbers>

#include "base/hash.h"
#include "kernels/dispatch.h"
#include "kernels/elementwise.h"
#include "kernels/invocation.h"
#include "kernels/rules.h"

namespace plait::kernels {
namespace {

Result<Spec> InferSame(Specs inputs, const Attributes& /*none*/) { return inputs[0]; }

Result<Spec> InferCast(Specs inputs, const Attributes& attributes) {
  PLAIT_TRY(const DType dtype, attributes.Get<DType>("dtype"));
  if (dtype == DType::kBytes) return Unsupported(dtype);
  return Spec{dtype, inputs[0].shape};
}

Status CastTo(Invocation& call) {
  PLAIT_TRY(const Spec spec, call.Infer());
  return call.Yield(call.value(0), spec.dtype);
}

Result<Spec> InferFill(Specs inputs, const Attributes& attributes) {
  PLAIT_TRY(const Ints sizes, attributes.Get<Ints>("shape"));
  const Dims shape(sizes);
  PLAIT_TRY(const std::optional<Dims> both, Broadcast(shape, inputs[0].shape));
  if (both && *both != shape) {
    return Invalid("a value of shape {} cannot fill {}", inputs[0].shape->ToString(),
                   shape.ToString());
  }
  return Spec{inputs[0].dtype, shape};
}

Status Fill(Invocation& call) {
  PLAIT_TRY(const Tensor* out, call.AllocateInferred());
  if (out->count() > 0) call.Pack(Broadcasted(call.input(0), out->shape()), out->data());
  return {};
}

Result<Spec> InferRandom(Specs /*none*/, const Attributes& attributes) {
  PLAIT_TRY(const Ints shape, attributes.Get<Ints>("shape"));
  PLAIT_TRY(const DType dtype, attributes.Get<DType>("dtype", DType::kFloat32));
  PLAIT_RETURN_IF_ERROR(attributes.Get<std::int64_t>("seed", 0).status());
  if (KindOf(dtype) != 2) return Unsupported(dtype);
  return Spec{dtype, Dims(shape)};
}

// From [0, 1), with no more digits than the type has: rounding must not reach 1.
double Uniform(Hash stream, std::uint64_t index, DType dtype) {
  int digits = dtype == DType::kFloat32 ? 24 : 53;
  if (IsHalf(dtype)) digits = dtype == DType::kFloat16 ? 11 : 8;
  return static_cast<double>(stream.Add(index).value() >> (64 - digits)) /
         static_cast<double>(std::uint64_t{1} << digits);
}

// Box and Muller's transform.
double Normal(Hash stream, std::uint64_t index, DType /*any*/) {
  const double radius = std::sqrt(-2 * std::log(1 - Uniform(stream, 2 * index, DType::kFloat64)));
  return radius * std::cos(2 * std::numbers::pi * Uniform(stream, 2 * index + 1, DType::kFloat64));
}

// Each element is a function of the seed and its index, and so the same on any device.
template <auto kDraw>
Status Random(Invocation& call) {
  PLAIT_TRY(const Spec spec, call.Infer());
  PLAIT_TRY(const std::int64_t seed,
            call.attributes().Get<std::int64_t>("seed", static_cast<std::int64_t>(call.seed())));
  PLAIT_TRY(Value out, call.Scratch(Working(spec.dtype), *spec.shape));
  const Hash stream = Hash().Add(seed);
  const auto draw = [&]<typename T>(std::span<T> elements) {
    for (std::uint64_t i = 0; T & element : elements) {
      element = static_cast<T>(kDraw(stream, i++, spec.dtype));
    }
  };
  out->dtype() == DType::kFloat32 ? draw(out->elements<float>()) : draw(out->elements<double>());
  return call.Yield(std::move(out), spec.dtype);
}

}  // namespace

void AddSources(Registry& registry) {
  registry.Add(
      MakeOp("identity", 1, InferSame, [](Invocation& call) { return call.Forward(0, 0); }));
  registry.Add(MakeOp("cast", 1, InferCast, CastTo, {"dtype"}));
  registry.Add(MakeOp("fill", 1, InferFill, Fill, {"shape"}));
  const std::vector<std::string> random = {"shape", "dtype", "seed"};
  registry.Add(MakeOp("random_uniform", 0, InferRandom, Random<Uniform>, random));
  registry.Add(MakeOp("random_normal", 0, InferRandom, Random<Normal>, random));
}

}  // namespace plait::kernels
