// A function before it is placed: its graph, and what its author said about each node.
#pragma once

#include "graph/graph.h"
#include "kernels/op.h"
#include "plait/operand.h"
#include "tensor/device_name.h"

namespace plait::graph {

struct Note {
  std::vector<Spec> outputs;
  Site site;
  int request = 0;  // In Draft::requests.
  int within = 0;   // The same, for what the nested calls around it have asked for.
  int scope = 0;    // In Draft::scopes.
  int beside = -1;  // A node on whose device it must be.
};

struct Draft {
  // function "step"
  std::string Title() const { return is_collective ? name : "function \"" + name + "\""; }
  std::vector<Spec> ResultSpecs() const;
  // matmul#12 (train.py:40)
  std::string Describe(int node) const;
  const Spec& SpecOf(Edge edge) const { return notes[edge.node].outputs[edge.output]; }
  // Whether a call may have that many arguments, and that as one of them.
  Status CheckArity(std::size_t count) const;
  Status CheckArgument(std::size_t index, const Spec& given) const;

  std::string name;
  bool is_collective = false;
  Graph graph;
  std::vector<Note> notes;                            // By node.
  std::vector<DeviceName> requests = {DeviceName()};  // The first asks for nothing.
  std::vector<std::string> scopes = {""};  // The nested calls, as errors begin with them.
  int depth = 0;

  std::vector<int> arguments;
  std::vector<kernels::Access> access;  // By argument: what is done to it, if it is a variable.
  std::vector<int> results;
  // Each variable, and the stateful ops together, have a chain of nodes that puts their uses in
  // order, and so do the ops on each device's shared state. These are the ends, by the beginnings:
  // an argument, or one of `stateful`.
  std::map<int, Edge> chain_ends;
  std::map<int, int> stateful;  // By request.
  std::vector<int> effects;     // They run even if no result needs them.

  std::vector<int> order;  // From Validate.
};

// Two arguments would have separate chains, and so leave the variable's uses unordered.
Status SameVariableTwice();

// "train.py:40", or nothing.
std::string ToString(Site site);

}  // namespace plait::graph
