// lowtide._core: the C++ library as the Python package needs it.

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <filesystem>
#include <iostream>
#include <tuple>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "api/access.h"
#include "api/steps.h"
#include "base/units.h"
#include "cli/cli.h"
#include "cli/command.h"
#include "graph/names.h"
#include "models/model.h"
#include "python/advice.h"
#include "python/launch.h"
#include "python/limits.h"
#include "python/locator.h"
#include "python/regions.h"
#include "python/share.h"
#include "python/subject.h"
#include "report/report.h"
#include "report/terminal.h"
#include "runtime/memory/host_heap.h"

namespace lowtide::core {
namespace {

namespace py = pybind11;
using namespace py::literals;  // NOLINT(google-build-using-namespace)
using WithoutGil = py::call_guard<py::gil_scoped_release>;
using Path = std::filesystem::path;

py::object ToPython(const c10::IValue& value) {
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isNone()) return py::none();
  if (value.isGenericDict()) {
    py::dict dict;
    for (const auto& item : value.toGenericDict())
      dict[ToPython(item.key())] = ToPython(item.value());
    return dict;
  }
  py::list list;
  const c10::ArrayRef<c10::IValue> elements =
      value.isTuple() ? value.toTupleRef().elements().asArrayRef() : value.toListRef();
  for (const c10::IValue& element : elements) list.append(ToPython(element));
  return value.isTuple() ? py::object(py::tuple(list)) : py::object(list);
}

// Runs Python code for the command. It raises ValueError for what is the user's to mend.
template <typename Function>
absl::Status Guarded(const Function& function) {
  const py::gil_scoped_acquire gil;
  try {
    function();
    return absl::OkStatus();
  } catch (const py::error_already_set& error) {
    return {error.matches(PyExc_ValueError) ? absl::StatusCode::kInvalidArgument
                                            : absl::StatusCode::kUnknown,
            py::str(error.value()).cast<std::string>()};
  }
}

// Fronts a lowtide._models.PythonModel.
class PythonModel final : public Model {
 public:
  explicit PythonModel(py::object model) : model_(Share(std::move(model))) {}

  std::string Signature() const override {
    const py::gil_scoped_acquire gil;
    return model_->attr("signature")().cast<std::string>();
  }

  absl::StatusOr<std::vector<c10::IValue>> Bind(std::vector<c10::IValue> inputs) const override {
    absl::Status status = Guarded([&] { model_->attr("check")(Arguments(inputs)); });
    if (!status.ok()) return status;
    return inputs;
  }

  c10::IValue Forward(std::vector<c10::IValue> arguments) override {
    c10::IValue outputs;
    absl::Status status = Guarded([&] {
      outputs = model_->attr("forward")(Arguments(arguments)).cast<std::vector<at::Tensor>>();
    });
    if (!status.ok()) throw std::runtime_error(std::string(status.message()));
    return outputs.toListRef().size() == 1 ? outputs.toListRef()[0] : outputs;
  }

  std::vector<NamedTensor> Tensors() const override {
    const py::gil_scoped_acquire gil;
    return ToNamedTensors(model_->attr("tensors")());
  }

  absl::StatusOr<std::vector<std::string>> StartTraining() override {
    absl::Status status = Guarded([&] { model_->attr("train")(); });
    if (!status.ok()) return status;
    return std::vector<std::string>();
  }

  absl::Status Save(const Sink& sink) const override {
    const auto write = [&](const py::buffer& bytes) {
      const py::buffer_info view = bytes.request();
      sink({static_cast<const char*>(view.ptr), static_cast<size_t>(view.size * view.itemsize)});
    };
    return Guarded([&] { model_->attr("save")(py::cpp_function(write)); });
  }

  std::function<void()> Snapshot(const TensorTest& skip) override {
    const py::gil_scoped_acquire gil;
    auto [tensors, put_back] =
        model_->attr("snapshot")().cast<std::pair<std::vector<at::Tensor>, py::object>>();
    return [restore = Preserve(tensors, skip), put_back = Share(std::move(put_back))] {
      const py::gil_scoped_acquire restoring;
      (*put_back)(restore().toTensorVector());
    };
  }

  Location Locate() const override {
    const py::gil_scoped_acquire gil;
    return model_->attr("locator").cast<Locator&>().Locate();
  }

 private:
  static py::list Arguments(const std::vector<c10::IValue>& values) {
    py::list list;
    for (const c10::IValue& value : values) list.append(ToPython(value));
    return list;
  }

  std::shared_ptr<py::object> model_;
};

int RunCommand(const std::vector<std::string>& arguments, const py::function& open) {
  const py::gil_scoped_release no_gil;
  return Main(arguments, [&](const ModelSource& source) -> absl::StatusOr<std::unique_ptr<Model>> {
    std::unique_ptr<Model> model;
    absl::Status status = Guarded([&] {
      model = std::make_unique<PythonModel>(open(source.path, source.method, source.device.str()));
    });
    if (!status.ok()) return status;
    return model;
  });
}

using PlanOrPath = std::optional<std::variant<Path, lowtide::Plan>>;

std::optional<lowtide::Plan> Open(const PlanOrPath& plan) {
  if (!plan) return std::nullopt;
  const Path* path = std::get_if<Path>(&*plan);
  return path != nullptr ? lowtide::Plan::Load(*path) : std::get<lowtide::Plan>(*plan);
}

// So that a mistake is told before the script starts, and not hours into it.
void CheckRun(const std::string& budget, const std::string& host_limit, const std::string& swap_dir,
              const std::string& report) {
  OrThrow(ParseHostLimitFlag(host_limit));
  ParseOptions({.budget = budget, .swap_dir = swap_dir}, std::nullopt);
  if (!report.empty()) OrThrow(CheckReportPath(report));
}

// At each doubling from 1 GiB on. An allocation must not wait for the interpreter, so this does
// not.
void TellOfGrowth(int64_t reserved_bytes) {
  static std::atomic<int64_t> told_bytes = kGiB / 2;
  if (reserved_bytes < 2 * told_bytes) return;
  told_bytes = reserved_bytes;
  std::cerr << absl::StrCat("lowtide: Reserved ", FormatBytes(reserved_bytes),
                            " on the host so far.\n");
}

void BindResults(py::module_& module) {
  py::class_<lowtide::Plan>(module, "Plan", "What to swap and what to recompute, and when.")
      .def_static(
          "load", [](const Path& path) { return lowtide::Plan::Load(path); }, "path"_a)
      .def(
          "save", [](const lowtide::Plan& plan, const Path& path) { plan.Save(path); }, "path"_a)
      .def_property_readonly("budget_bytes", &lowtide::Plan::budget_bytes)
      .def_property_readonly("peak_bytes", &lowtide::Plan::peak_bytes)
      .def_property_readonly("step_seconds", &lowtide::Plan::step_seconds)
      .def_property_readonly(
          "unplanned_peak_bytes",
          [](const lowtide::Plan& plan) { return Access::Data(plan)->unplanned_peak_bytes; })
      .def_property_readonly(
          "unplanned_step_seconds",
          [](const lowtide::Plan& plan) { return Access::Data(plan)->unplanned_step_seconds; })
      .def("__repr__", [](const lowtide::Plan& self) {
        const Plan& plan = *Access::Data(self);
        return absl::StrCat("<Plan for ", FormatBytes(plan.budget_bytes), ": ",
                            FormatBytes(plan.peak_bytes), " and ", FormatSeconds(plan.step_seconds),
                            " a step, from ", FormatBytes(plan.unplanned_peak_bytes), " and ",
                            FormatSeconds(plan.unplanned_step_seconds), ">");
      });

  using lowtide::Profile;
  py::class_<Profile>(module, "Profile", "One measured step.")
      .def_static(
          "load", [](const Path& path) { return Profile::Load(path); }, "path"_a)
      .def(
          "save", [](const Profile& profile, const Path& path) { profile.Save(path); }, "path"_a)
      .def_property_readonly("peak_bytes", &Profile::peak_bytes)
      .def_property_readonly("step_seconds", &Profile::step_seconds)
      .def(
          "text",
          [](const Profile& profile, const PlanOrPath& plan) { return profile.Text(Open(plan)); },
          "plan"_a = py::none())
      .def_property_readonly("gradient_order", &Profile::gradient_order)
      .def_property_readonly("op_cache_hit_rate", &Profile::op_cache_hit_rate)
      .def("diff", &Profile::Diff, "after"_a)
      .def(
          "report",
          [](const Profile& profile, const Path& path, const PlanOrPath& plan) {
            profile.Report(path, Open(plan));
          },
          "path"_a, "plan"_a = py::none(), WithoutGil())
      .def("__str__", [](const Profile& profile) { return profile.Text(); })
      .def("__repr__",
           [](const Profile& profile) {
             return "<Profile of " + Headline(*Access::Data(profile)) + ">";
           })
      .def(
          "_repr_html_",
          [](const Profile& profile, const std::optional<lowtide::Plan>& plan) {
            return OrThrow(
                ReportHtml(*Access::Data(profile), plan ? Access::Data(*plan).get() : nullptr));
          },
          "plan"_a = py::none(), WithoutGil());

  using Advice = lowtide::BucketAdvice;
  py::class_<Advice>(module, "BucketAdvice", "How to merge gradients into all-reduce messages.")
      .def_readonly("bucket_cap_mb", &Advice::bucket_cap_mb)
      .def("__str__", [](const Advice& advice) { return advice.text; })
      .def("__repr__",
           [](const Advice& advice) {
             return absl::StrCat("<BucketAdvice: bucket_cap_mb=", advice.bucket_cap_mb, ">");
           })
      .def(py::pickle(
          [](const Advice& advice) { return std::pair(advice.bucket_cap_mb, advice.text); },
          [](const std::pair<int64_t, std::string>& state) {
            return Advice{state.first, state.second};
          }));
  module.def("advise_buckets",
             py::overload_cast<const Profile&, const std::string&, const std::string&>(
                 &lowtide::AdviseBuckets));
  module.def("advise_buckets", py::overload_cast<const Profile&, const std::map<int64_t, double>&>(
                                   &lowtide::AdviseBuckets));

  module.def(
      "profile", [](const py::function& step, const py::object& subject, const std::string& mode,
                    const std::string& host_limit, const std::string& swap_dir, bool ops_alone) {
        const Subject converted = ToSubject(subject);
        const py::gil_scoped_release no_gil;
        const auto run = [&] {
          const py::gil_scoped_acquire gil;
          step();
        };
        return ProfileSubject(
            run, converted,
            {.mode = mode, .host_limit = host_limit, .swap_dir = swap_dir, .ops_alone = ops_alone});
      });
  module.def(
      "plan",
      [](const Profile& profile, const std::string& budget, const std::string& strategy,
         const std::string& host_limit) {
        return lowtide::MakePlan(profile, budget, {.strategy = strategy, .host_limit = host_limit});
      },
      WithoutGil());
}

}  // namespace
}  // namespace lowtide::core

PYBIND11_MODULE(_core, module) {
  pybind11::register_exception<lowtide::BudgetError>(module, "BudgetError", PyExc_RuntimeError)
      .doc() = "A budget cannot be met, or a step has gone over a strict one.";
  lowtide::core::BindResults(module);
  lowtide::core::BindLimits(module);
  lowtide::core::BindAdvice(module);
  lowtide::core::BindRegions(module);
  lowtide::core::BindLaunch(module);
  module.def("check_run", &lowtide::core::CheckRun);
  module.def("tell_of_growth", [](bool on) {
    lowtide::core::HostHeap::on_growth = on ? lowtide::core::TellOfGrowth : nullptr;
  });
  module.def("format_bytes", &lowtide::core::FormatBytes);
  module.def("format_seconds", &lowtide::core::FormatSeconds);
  module.def("run_command", &lowtide::core::RunCommand);
}
