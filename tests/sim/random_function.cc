#include "sim/random_function.h"

#include <algorithm>

namespace plait::sim {
namespace {

constexpr int kCarried = 2;  // Values that a branch, a loop or a call gives.
constexpr std::uint64_t kTrips = 4;

Block DrawBlock(World& world, int visible, int depth, int results) {
  const auto draw = [&](int count) { return static_cast<int>(world.Draw(count - 1)); };
  // Mostly a recent one, so that chains form.
  const auto value = [&] {
    return visible - 1 - draw(draw(2) == 0 ? visible : std::min(visible, 3));
  };
  Block block;
  for (int left = draw(depth == 0 ? 24 : 6); left > 0; --left) {
    auto kind =
        static_cast<Statement::Kind>(draw(depth < 3 ? Statement::kCall + 1 : Statement::kCond));
    // A dead value kills most of what follows it.
    if (kind == Statement::kSwitch && draw(3) > 0) kind = Statement::kAdd;
    Statement statement = {kind, {value(), value(), value()}, {draw(8), draw(8), draw(8)}, draw(6)};
    if (kind == Statement::kCond)
      statement.blocks.push_back(DrawBlock(world, visible, depth + 1, kCarried));
    if (kind >= Statement::kCond) {
      const int inside =
          kind == Statement::kCall ? kCarried : visible + (kind == Statement::kLoop ? kCarried : 0);
      statement.blocks.push_back(DrawBlock(world, inside, depth + 1, kCarried));
    }
    if (kind == Statement::kAllReduce) visible += 2;
    if (kind != Statement::kAssign && kind != Statement::kAssignAdd) {
      visible += kind >= Statement::kCond ? kCarried : 1;
    }
    block.statements.push_back(std::move(statement));
  }
  for (int i = 0; i < results; ++i) block.results.push_back(value());
  return block;
}

template <typename T>
std::vector<T> Joined(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

std::vector<Number> Run(const Block& block, std::vector<Number> values,
                        std::vector<std::uint64_t>& variables) {
  for (const Statement& statement : block.statements) {
    const Number a = values[statement.operands[0]];
    const Number b = values[statement.operands[1]];
    const Number c = values[statement.operands[2]];
    std::uint64_t& variable = variables[statement.number % variables.size()];
    const bool odd = c && *c % 2 == 1;
    std::vector<Number> made(kCarried);
    switch (statement.kind) {
      case Statement::kAdd:
        made = {a && b ? Number(*a + *b) : Number()};
        break;
      case Statement::kMultiply:
        made = {a && b ? Number(*a * *b + 1) : Number()};
        break;
      case Statement::kConstant:
        made = {statement.number};
        break;
      case Statement::kRead:
        made = {variable};
        break;
      case Statement::kAssign:
      case Statement::kAssignAdd:
        if (a) variable = *a + (statement.kind == Statement::kAssign ? 0 : variable);
        made.clear();
        break;
      case Statement::kAllReduce:
        made.assign(3, a && b && c ? Number(*a + *b + *c) : Number());
        break;
      case Statement::kSwitch:
        made = {c && odd == (statement.number % 2 == 1) ? a : Number()};
        break;
      case Statement::kMerge:
        made = {a && c ? Number(*a + (odd ? 1 : 0)) : Number()};
        break;
      case Statement::kCond:
        if (c) made = Run(statement.blocks[odd ? 1 : 0], values, variables);
        break;
      case Statement::kLoop:
        if (c) made = {a, b};
        for (std::uint64_t trip = 0; c && trip < *c % kTrips; ++trip) {
          made = Run(statement.blocks[0], Joined(values, made), variables);
        }
        break;
      case Statement::kCall:
        made = Run(statement.blocks[0], {a, b}, variables);
    }
    values = Joined(std::move(values), made);
  }
  std::vector<Number> results;
  results.reserve(block.results.size());
  for (const int result : block.results) results.push_back(values[result]);
  return results;
}

class Emitter {
 public:
  Emitter(std::int64_t length, const std::vector<std::string>& devices)
      : length_(length), devices_(devices), graph_("random") {}

  Result<Function> Whole(const Block& body) {
    Symbols arguments;
    for (int i = 0; i < RandomFunction::kArguments + RandomFunction::kVariables; ++i) {
      const bool variable = i >= RandomFunction::kArguments;
      (variable ? variables_ : arguments)
          .push_back(graph_.Argument({DType::kUInt64, Dims{length_}, variable}));
    }
    return graph_.Finish(Emit(body, arguments));
  }

 private:
  Terms Emit(const Block& block, Symbols values) {
    for (const Statement& statement : block.statements)
      values = Joined(values, Emit(statement, values));
    Terms results;
    for (const int result : block.results)
      results.emplace_back(values[std::min<std::size_t>(result, values.size() - 1)]);
    return results;
  }

  Symbols Emit(const Statement& statement, const Symbols& values) {
    if (!graph_.status().ok()) return {};
    const Symbol& a = values[statement.operands[0]];
    const Symbol& b = values[statement.operands[1]];
    const Symbol& c = values[statement.operands[2]];
    const Symbol& variable = variables_[statement.number % variables_.size()];
    const auto on = [&](int which, std::string_view op, const Terms& inputs,
                        const Attributes& attributes = {}) {
      // One in eight is left to the placer.
      const int device = statement.devices[which];
      return graph_.Add(op, inputs, attributes,
                        {device == 7 ? "" : devices_[device % devices_.size()]});
    };
    const auto rest = [&](std::int64_t divisor) {
      return on(2, "remainder", {on(2, "gather", {c, 0}), divisor});
    };
    const auto odd = [&] { return on(2, "equal", {rest(2), 1}); };
    const auto inner = [&](int which) { return Emit(statement.blocks[which], values); };
    switch (statement.kind) {
      case Statement::kAdd:
        return {on(0, "add", {a, b})};
      case Statement::kMultiply:
        return {on(1, "add", {on(0, "multiply", {a, b}), 1})};
      case Statement::kConstant:
        return {on(0, "fill", {on(0, "cast", {statement.number}, {{"dtype", DType::kUInt64}})},
                   {{"shape", length_}})};
      case Statement::kRead:
        return {on(0, "identity", {variable})};
      case Statement::kAssign:
      case Statement::kAssignAdd:
        on(0, statement.kind == Statement::kAssign ? "assign" : "assign_add", {variable, a});
        return {};
      case Statement::kAllReduce:
        return graph_.Collect(CollectiveOp::kAllReduce,
                              {on(0, "identity", {a}), on(1, "identity", {b}), c});
      case Statement::kSwitch:
        return {graph_.Switch(a, odd())[statement.number % 2]};
      case Statement::kMerge: {
        const Symbols sides = graph_.Switch(a, odd());
        return {graph_.Merge({on(0, "identity", {sides[0]}), on(1, "add", {sides[1], 1})})[0]};
      }
      case Statement::kCond:
        return graph_.Cond(odd(), [&] { return inner(1); }, [&] { return inner(0); });
      case Statement::kLoop: {
        const Symbol trips = rest(kTrips);
        const Symbols last =
            graph_.While([&](const Symbols& carried) { return on(0, "less", {carried[0], trips}); },
                         [&](const Symbols& carried) {
                           return Joined<Term>(
                               {on(1, "add", {carried[0], 1})},
                               Emit(statement.blocks[0], Joined(values, {carried[1], carried[2]})));
                         },
                         {0, a, b}, {.parallel_iterations = statement.number + 1});
        return {last[1], last[2]};
      }
      case Statement::kCall:
        break;
    }
    const Result<Function> callee = Emitter(length_, devices_).Whole(statement.blocks[0]);
    if (!callee.ok()) return {graph_.Add(callee.status().message(), {})};
    return graph_.Call(*callee, Joined<Term>({a, b}, {variables_.begin(), variables_.end()}));
  }

  const std::int64_t length_;
  const std::vector<std::string>& devices_;
  GraphBuilder graph_;
  Symbols variables_;
};

}  // namespace

RandomFunction RandomFunction::Draw(World& world) { return {DrawBlock(world, kArguments, 0, 4)}; }

std::vector<Number> RandomFunction::Interpret(std::vector<Number> arguments,
                                              std::vector<std::uint64_t>& variables) const {
  return Run(body, std::move(arguments), variables);
}

Result<Function> RandomFunction::Build(std::int64_t length,
                                       const std::vector<std::string>& devices) const {
  return Emitter(length, devices).Whole(body);
}

}  // namespace plait::sim
