// The bindings of clusters, of the graph builder and of shared state, and what they share.
#pragma once

#include <nanobind/nanobind.h>

#include "arrays.h"
#include "calls.h"
#include "plait/cluster.h"

namespace plait::python {

void BindCluster(nanobind::module_& module);
void BindBuilder(nanobind::module_& module);
void BindSharedState(nanobind::module_& module, nanobind::class_<Cluster>& cluster);

// The innermost frame of Python that is neither in the package nor in PyTorch.
Site CallerSite();

// Runs `work` with that, and without the GIL.
template <typename Work>
auto Issued(Work work) {
  const Site site = CallerSite();
  auto made = Unlocked([&] { return work(site); });
  Check({});
  return made;
}

// From a number, a timedelta, or None.
std::optional<Duration> Seconds(const char* what, nanobind::handle seconds);
// From a dict, or None.
Attributes ReadAttributes(nanobind::handle attributes);
// Its kind, operator, algorithm and subdivisions.
CollectiveCall ReadCollective(const nanobind::tuple& call);

// A type's name, a shape or None, and whether it is a variable.
nanobind::tuple ToPython(const Spec& spec);
nanobind::tuple ToPython(const Dims& shape);
// Without a copy.
nanobind::object ToNumpy(Tensor tensor);

// A Handle or a Symbol, a plain number, or an array.
template <typename Reference>
OperandOf<Reference> ReadOperand(nanobind::handle operand) {
  namespace nb = nanobind;
  PyObject* object = operand.ptr();
  if (PyFloat_CheckExact(object)) return PyFloat_AS_DOUBLE(object);
  if (PyBool_Check(object)) return object == Py_True;
  if (PyLong_CheckExact(object)) return nb::cast<std::int64_t>(operand);
  if (PyComplex_CheckExact(object)) {
    return std::complex(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object));
  }
  if (nb::isinstance<Reference>(operand)) return *nb::inst_ptr<Reference>(operand);
  return Checked(ViewArray(operand));
}

template <typename Reference>
std::vector<OperandOf<Reference>> ReadOperands(const nanobind::list& operands) {
  std::vector<OperandOf<Reference>> read;
  read.reserve(operands.size());
  for (const nanobind::handle operand : operands) read.push_back(ReadOperand<Reference>(operand));
  return read;
}

}  // namespace plait::python
