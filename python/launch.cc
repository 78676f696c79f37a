// A compiled forward often waits for the host, so all that is done for each tensor is done here and
// not in Python. The GIL stays held: copying a tensor that Python knows would only take it again.

#include "python/launch.h"

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "base/units.h"
#include "python/share.h"
#include "runtime/region.h"
#include "runtime/rerun/recipe.h"

namespace lowtide::core {
namespace {

namespace py = pybind11;
using Tensors = RegionCall::Tensors;

// A region that writes more than this to its inputs is not rerun: it would need copies of them.
constexpr int64_t kMostWrittenBytes = kMiB;

// What is known of a graph that Inductor has compiled.
struct Code {
  RegionCall::Pass pass;
  std::vector<size_t> written;  // Places among its arguments, in order.
  bool foreign;                 // See RegionCall.
};

int64_t Bytes(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

Tensors Clones(const Tensors& tensors) {
  Tensors clones;
  for (const at::Tensor& tensor : tensors) clones.push_back(tensor.tensor_data().clone());
  return clones;
}

// One call of a graph's code, less its tensors, which the runtime keeps track of.
class Body {
 public:
  // Fills in `region`, and takes the tensors out of `arguments`.
  Body(const Code& code, py::object compiled, const py::sequence& arguments, RegionCall& region)
      : compiled_(std::move(compiled)) {
    bool numbers_only = true;
    int64_t written_bytes = 0;
    for (const py::object argument : arguments) {
      if (!THPVariable_Check(argument.ptr())) {
        numbers_only &=
            argument.is_none() || PyLong_Check(argument.ptr()) || PyFloat_Check(argument.ptr());
        places_.push_back({.other = argument});
        continue;
      }
      const at::Tensor& tensor = THPVariable_Unpack(argument.ptr());
      const bool written = std::ranges::binary_search(code.written, places_.size());
      (written ? region.written : region.inputs).push_back(tensor);
      written_bytes += written ? Bytes(tensor) : 0;
      places_.push_back({.other = {}, .written = written});
    }
    if (PyList_Check(arguments.ptr())) arguments.attr("clear")();

    const bool forward = code.pass == RegionCall::Pass::kForward;
    region.foreign |= forward && (!numbers_only || written_bytes > kMostWrittenBytes);
    rerunnable_ = forward && !region.foreign;
  }

  Tensors operator()(Tensors inputs, Tensors written, bool kept) {
    const py::gil_scoped_acquire gil;
    if (!has_run_) {
      if (rerunnable_ && kept) written_before_ = Clones(written);
      result_ = Run(std::move(inputs), std::move(written));
      has_run_ = true;
      return TensorsIn(result_);
    }
    return TensorsIn(Run(std::move(inputs), Clones(written_before_)));
  }

  py::object TakeResult() { return std::move(result_); }

 private:
  struct Place {
    py::object other;  // Null for a tensor.
    bool written = false;
  };

  py::object Run(Tensors inputs, Tensors written) const {
    py::list arguments(places_.size());
    for (size_t i = places_.size(); i-- > 0;) {
      if (places_[i].other) {
        arguments[i] = places_[i].other;
        continue;
      }
      Tensors& from = places_[i].written ? written : inputs;
      arguments[i] = py::reinterpret_steal<py::object>(THPVariable_Wrap(from.back()));
      from.pop_back();
    }
    return compiled_(arguments);
  }

  static Tensors TensorsIn(const py::object& outputs) {
    Tensors tensors;
    for (const py::handle output : outputs) {
      if (THPVariable_Check(output.ptr())) tensors.push_back(THPVariable_Unpack(output.ptr()));
    }
    return tensors;
  }

  py::object compiled_;
  std::vector<Place> places_;
  bool rerunnable_ = false;
  bool has_run_ = false;
  py::object result_;
  Tensors written_before_;
};

py::object Launch(const Code& code, py::object compiled, const py::sequence& arguments) {
  RegionCall region;
  region.pass = code.pass;
  region.foreign = code.foreign;
  const std::shared_ptr<Body> body = Share(Body(code, std::move(compiled), arguments, region));
  region.body = [body](Tensors inputs, Tensors written, bool kept) {
    return (*body)(std::move(inputs), std::move(written), kept);
  };
  RunRegion(std::move(region));
  return body->TakeResult();
}

}  // namespace

void BindLaunch(py::module_& module) {
  py::enum_<RegionCall::Pass>(module, "Pass")
      .value("FORWARD", RegionCall::Pass::kForward)
      .value("BACKWARD", RegionCall::Pass::kBackward)
      .value("INFERENCE", RegionCall::Pass::kInference);
  py::class_<Code>(module, "Code")
      .def(py::init<RegionCall::Pass, std::vector<size_t>, bool>(), py::arg("kind"),
           py::arg("written"), py::arg("foreign"))
      .def_readonly("kind", &Code::pass)
      .def("launch", &Launch);
  module.def("always_repeats", &AlwaysRepeats);
  module.def("searches_convolutions", &SearchesConvolutions);
}

}  // namespace lowtide::core
