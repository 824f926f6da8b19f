// The native half of plait.torch.rpc.
#pragma once

#include <nanobind/nanobind.h>

namespace plait::python {

void BindAgent(nanobind::module_& module);

}  // namespace plait::python
