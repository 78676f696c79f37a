// The part of lowtide._core that gives advice.

#ifndef LOWTIDE_PYTHON_ADVICE_H_
#define LOWTIDE_PYTHON_ADVICE_H_

#include <pybind11/pybind11.h>

namespace lowtide::core {

void BindAdvice(pybind11::module_& module);

}  // namespace lowtide::core

#endif  // LOWTIDE_PYTHON_ADVICE_H_
