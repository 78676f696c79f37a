// What Python knows of a model, as the library takes it.

#ifndef LOWTIDE_PYTHON_SUBJECT_H_
#define LOWTIDE_PYTHON_SUBJECT_H_

#include <pybind11/pybind11.h>

#include <vector>

#include "profiler/subject.h"

namespace lowtide::core {

// From tuples of a name, a kind and a tensor.
std::vector<NamedTensor> ToNamedTensors(const pybind11::handle& tensors);

// From a lowtide._subject.Subject.
Subject ToSubject(const pybind11::object& object);

}  // namespace lowtide::core

#endif  // LOWTIDE_PYTHON_SUBJECT_H_
