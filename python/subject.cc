#include "python/subject.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <tuple>
#include <utility>

#include "api/access.h"
#include "graph/names.h"
#include "python/locator.h"
#include "python/regions.h"
#include "python/share.h"

namespace lowtide::core {

namespace py = pybind11;

std::vector<NamedTensor> ToNamedTensors(const py::handle& tensors) {
  std::vector<NamedTensor> named;
  for (const py::handle item : tensors) {
    auto [name, kind, tensor] = item.cast<std::tuple<std::string, std::string, at::Tensor>>();
    named.push_back({std::move(name), OrThrow(ParseName<Kind>(kind)), std::move(tensor)});
  }
  return named;
}

Subject ToSubject(const py::object& object) {
  const auto shared = Share(object);
  Subject subject;
  subject.name = object.attr("name").cast<std::string>();
  subject.complete = object.attr("complete").cast<bool>();
  subject.tensors = [shared] {
    const py::gil_scoped_acquire gil;
    return ToNamedTensors(shared->attr("tensors")());
  };
  subject.locate = [shared, locator = object.attr("locator").cast<Locator*>()] {
    const py::gil_scoped_acquire gil;
    return locator->Locate();
  };
  subject.partitioner = ToPartitioner(object.attr("partitioner"));
  subject.before_step = [shared](bool measuring) {
    const py::gil_scoped_acquire gil;
    shared->attr("before_step")(measuring);
  };
  subject.after_step = [shared] {
    const py::gil_scoped_acquire gil;
    shared->attr("after_step")();
  };
  return subject;
}

}  // namespace lowtide::core
