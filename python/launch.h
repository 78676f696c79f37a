// The binding that runs Inductor's code as one op of the runtime.

#ifndef LOWTIDE_PYTHON_LAUNCH_H_
#define LOWTIDE_PYTHON_LAUNCH_H_

#include <pybind11/pybind11.h>

namespace lowtide::core {

void BindLaunch(pybind11::module_& module);

}  // namespace lowtide::core

#endif  // LOWTIDE_PYTHON_LAUNCH_H_
