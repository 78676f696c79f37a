#include "python/advice.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <filesystem>
#include <variant>

#include "absl/strings/str_format.h"
#include "api/access.h"
#include "base/files.h"
#include "predict/advice/advisor.h"
#include "profiler/meter.h"
#include "profiler/profiler.h"
#include "python/subject.h"
#include "report/advice_text.h"
#include "report/page.h"
#include "report/progress.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

namespace py = pybind11;
using namespace py::literals;  // NOLINT(google-build-using-namespace)
using Path = std::filesystem::path;

void BindEstimates(py::module_& module) {
  py::class_<Estimate>(module, "Estimate", "One method at one batch size.")
      .def_readonly("batch", &Estimate::batch)
      .def_readonly("accumulation_steps", &Estimate::accumulation_steps)
      .def_readonly("peak_bytes", &Estimate::peak_bytes)
      .def_readonly("step_seconds", &Estimate::step_seconds)
      .def_readonly("throughput", &Estimate::throughput)
      .def_readonly("fits", &Estimate::fits)
      .def("__repr__", [](const Estimate& self) {
        return absl::StrFormat(
            "Estimate(batch=%d, accumulation_steps=%d, peak_bytes=%d, step_seconds=%g, "
            "throughput=%g, fits=%s)",
            self.batch, self.accumulation_steps, self.peak_bytes, self.step_seconds,
            self.throughput, self.fits ? "True" : "False");
      });

  const auto field = [](auto member) {
    return [member](const Advisor& self) { return self.advice().*member; };
  };
  const auto text = [](const Advisor& self) { return AdviceText(self.advice()); };
  py::class_<Advisor>(module, "Advice", "Which batch size and which method to train with.")
      .def_static(
          "load", [](const Path& path) { return Advisor(OrThrow(LoadAdvice(path))); }, "path"_a)
      .def(
          "save",
          [](const Advisor& self, const Path& path) {
            OrThrow(WriteFile(path, AdviceJson(self.advice())));
          },
          "path"_a)
      .def(
          "report",
          [](const Advisor& self, const Path& path) {
            OrThrow(WriteFile(path, AdvicePage(self.advice())));
          },
          "path"_a)
      .def_property_readonly("best_batch",
                             [](const Advisor& self) { return self.advice().best.batch; })
      .def_property_readonly("best_method", field(&Advice::best_method))
      .def_property_readonly("best", field(&Advice::best))
      .def_property_readonly("budget_bytes", field(&Advice::budget_bytes))
      .def_property_readonly("measured_batches", field(&Advice::measured_batches))
      .def_property_readonly("notes", field(&Advice::notes))
      .def(
          "largest_batch",
          [](const Advisor& self, const std::string& method) {
            return OrThrow(FindMethod(self.advice(), method))->largest_batch;
          },
          "method"_a = kNoMethod)
      .def(
          "predict",
          [](const Advisor& self, int64_t batch, const std::string& method) {
            return OrThrow(self.Predict(method, batch));
          },
          "batch"_a, "method"_a = kNoMethod, py::call_guard<py::gil_scoped_release>())
      .def("__str__", text)
      .def("__repr__", text)
      .def("_repr_html_", [](const Advisor& self) { return InFrame(AdvicePage(self.advice())); });
}

void BindMeter(py::module_& module) {
  py::class_<Meter>(module, "Meter")
      .def(py::init([](std::string name) {
        OpenDevice("cpu").IgnoreError();  // A CPU's memory is counted from here on.
        return Meter(std::move(name));
      }))
      .def("start_iteration",
           [](Meter& self, const std::string& device, int64_t batch) {
             OrThrow(self.StartIteration(
                 OrThrow(device.empty() ? ChooseDevice({}) : OpenDevice(device)), batch));
           })
      .def("finish_iteration", [](Meter& self) { OrThrow(self.FinishIteration()); });
}

// `measure(batch, budget_bytes)` gives a profile, or the message of running out of memory.
Advisor Advise(const py::function& measure, const std::string& batches, const std::string& budget,
               const std::optional<std::string>& fragmentation, std::optional<int64_t> global_batch,
               const std::vector<Meter>& meters, const std::string& tag) {
  AdviceOptions options{.batches = OrThrow(ParseBatches(batches)),
                        .memory_bytes = OrThrow(ParseMemory(budget)),
                        .global_batch = global_batch,
                        .machine = tag};
  if (fragmentation) options.fragmentation = OrThrow(ParseFragmentation(*fragmentation));
  for (const Meter& meter : meters) options.measured.push_back(meter.Result());
  const auto probe = [&](int64_t batch) -> absl::StatusOr<Profile> {
    const py::gil_scoped_acquire gil;
    const py::object result = measure(batch, options.BudgetBytes());
    if (py::isinstance<py::str>(result)) {
      return absl::ResourceExhaustedError(result.cast<std::string>());
    }
    return *Access::Data(result.cast<const lowtide::Profile&>());
  };
  const py::gil_scoped_release no_gil;
  return OrThrow(Advisor::Create(probe, options));
}

}  // namespace

void BindAdvice(py::module_& module) {
  BindEstimates(module);
  BindMeter(module);
  module.def("advise", &Advise);
  module.def("probe", [](const py::function& step, const py::object& object,
                         std::optional<int64_t> budget_bytes, const std::string& host_limit,
                         const std::string& swap_dir) {
    const Subject subject = ToSubject(object);
    const py::gil_scoped_release no_gil;
    const auto run = [&] {
      const py::gil_scoped_acquire gil;
      step();
    };
    ProgressBar progress("Profiling");
    const ProfileOptions options{.host_limit_bytes = ParseHostLimit(host_limit),
                                 .swap_dir = swap_dir,
                                 .progress = progress.Callback()};
    return Access::Own(OrThrow(ProfileProbe(run, subject, options, budget_bytes)));
  });
}

}  // namespace lowtide::core
