// Limits, and what the Python package tells the runtime of a running program.

#ifndef LOWTIDE_PYTHON_LIMITS_H_
#define LOWTIDE_PYTHON_LIMITS_H_

#include <pybind11/pybind11.h>

namespace lowtide::core {

void BindLimits(pybind11::module_& module);

}  // namespace lowtide::core

#endif  // LOWTIDE_PYTHON_LIMITS_H_
