// The two kernels from which, with transfers and concat, collectives among devices are made.

#include <algorithm>

#include "kernels/layout.h"
#include "kernels/rules.h"

namespace plait::kernels {
namespace {

// Part `index` of `parts`: equally many rows, or if `flat`, about equally many elements.
struct Part {
  static Result<Part> Of(const Dims& whole, const Attributes& attributes) {
    PLAIT_TRY(const std::int64_t index, attributes.Get<std::int64_t>("index"));
    PLAIT_TRY(const std::int64_t parts, attributes.Get<std::int64_t>("parts"));
    PLAIT_TRY(const bool flat, attributes.Get<bool>("flat", false));
    if (index < 0 || index >= parts || parts > kMostInputs) {
      return Invalid("there is no part {} of {}", index, parts);
    }
    const auto count = static_cast<std::int64_t>(Product(whole, 0, whole.size()));
    const std::int64_t first = count * index / parts;
    if (flat) return Part{first, {count * (index + 1) / parts - first}};
    if (whole.empty() || whole[0] % parts != 0) {
      return Invalid("the shape {} cannot be cut into {} equal parts along its first axis",
                     whole.ToString(), parts);
    }
    return Part{first, Indexed(whole, 0, {whole[0] / parts})};
  }

  std::int64_t first;
  Dims shape;
};

Result<Spec> InferPart(Specs inputs, const Attributes& attributes) {
  if (!inputs[0].shape) return inputs[0];
  PLAIT_TRY(const Part part, Part::Of(*inputs[0].shape, attributes));
  return Spec{inputs[0].dtype, part.shape};
}

Status TakePart(Invocation& call) {
  PLAIT_TRY(const Part part, Part::Of(call.input(0).shape(), call.attributes()));
  call.outputs()[0] = call.value(0).View(part.first, part.shape);
  return {};
}

Result<ReduceOp> Operator(const Attributes& attributes) {
  PLAIT_TRY(const std::string name, attributes.Get<std::string>("op"));
  return ParseReduceOp(name);
}

Result<Spec> InferReduce(Specs inputs, const Attributes& attributes) {
  PLAIT_TRY(const ReduceOp op, Operator(attributes));
  PLAIT_RETURN_IF_ERROR(CheckMembersAgree(inputs));
  if (!Supports(inputs[0].dtype, op)) {
    return Invalid("{} is not defined for {}", Name(op), Name(inputs[0].dtype));
  }
  return inputs[0];
}

// In the order of the inputs, so that every member gets the same bits.
Status ReduceInputs(Invocation& call) {
  PLAIT_RETURN_IF_ERROR(call.Expect(call.input(0).count() * call.inputs()));
  PLAIT_TRY(const Tensor* out, call.AllocateInferred());
  const ReduceOp op = *Operator(call.attributes());
  std::vector<const std::byte*> operands(call.inputs());
  for (int i = 0; i < call.inputs(); ++i) operands[i] = call.input(i).data();
  call.Reduce({out->dtype(), op, op == ReduceOp::kMean ? call.inputs() : 1}, std::move(operands),
              *out);
  return {};
}

}  // namespace

Status CheckMembersAgree(Specs members) {
  const Spec& first = members[0];
  const auto other = std::ranges::find_if(members, [&](const Spec& member) {
    return member.dtype != first.dtype ||
           (member.shape && first.shape && member.shape != first.shape);
  });
  if (other == members.end()) return {};
  return {Code::kMismatch, fmt::format("member 0 has {}, but member {} has {}", first.ToString(),
                                       other - members.begin(), other->ToString())};
}

void AddCollectivePieces(Registry& registry) {
  registry.Add(MakeOp("_part", 1, InferPart, TakePart, {"index", "parts", "flat"}));
  Op reduce = MakeOp("_reduce", 1, InferReduce, ReduceInputs, {"op"});
  reduce.signature.most_inputs = kMostInputs;
  registry.Add(std::move(reduce));
}

}  // namespace plait::kernels
