#include "python/limits.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <utility>

#include "api/access.h"
#include "api/steps.h"
#include "graph/names.h"
#include "profiler/op_bench.h"
#include "python/locator.h"
#include "python/subject.h"
#include "runtime/follower.h"
#include "runtime/split/lists.h"

namespace lowtide::core {
namespace {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

struct Options {
  Subject subject;
  LimitOptions limit;
};

struct Limited {
  explicit Limited(const Options& options)
      : limit(OrThrow(Limit::Create(options.subject, options.limit))) {}
  std::shared_ptr<Limit> limit;
};
struct Standing : Limited {
  using Limited::Limited;
};
struct Block : Limited {
  using Limited::Limited;
};

// It is raised inside an op, and PyTorch lets only Python's own exceptions through as they are.
void Raise(const absl::Status& status) {
  const py::gil_scoped_acquire gil;
  const py::cpp_function fail([&] { OrThrow(status); });
  fail();
}

// Whether it is of a subclass, or has attributes of its own.
bool HasAttributes(const at::Tensor& tensor) {
  PyObject* const object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (object == nullptr || PyGILState_Check() == 0) return false;
  return !THPVariable_CheckExact(object) || py::len(py::handle(object).attr("__dict__")) > 0;
}

template <typename Getter>
py::cpp_function Released(Getter getter) {
  return py::cpp_function(getter, WithoutGil());
}

void BindClasses(py::module_& module) {
  py::class_<StepStats>(module, "StepStats")
      .def_readonly("peak_bytes", &StepStats::peak_bytes)
      .def_readonly("swapped_bytes", &StepStats::swapped_bytes)
      .def_readonly("fetched_bytes", &StepStats::fetched_bytes)
      .def_readonly("spilled_bytes", &StepStats::spilled_bytes)
      .def_readonly("recomputed_bytes", &StepStats::recomputed_bytes)
      .def_readonly("host_bytes", &StepStats::host_bytes)
      .def_readonly("host_reserved_bytes", &StepStats::host_reserved_bytes)
      .def_readonly("unplanned_evictions", &StepStats::unplanned_evictions)
      .def_readonly("unmatched_ops", &StepStats::unmatched_ops)
      .def_readonly("skimmed_ops", &StepStats::skimmed_ops)
      .def_readonly("split_ops", &StepStats::split_ops)
      .def_readonly("split_loss", &StepStats::split_loss)
      .def_readonly("slowest_op", &StepStats::slowest_op)
      .def_readonly("passes", &StepStats::passes);

  py::class_<Options>(module, "Options")
      .def(py::init([](const py::object& subject, const std::string& budget,
                       const std::string& host_limit, const std::string& swap_dir,
                       const std::optional<lowtide::Plan>& plan, bool strict,
                       std::function<void(const std::string&)> warn) {
        LimitOptions limit = ParseOptions(
            {.budget = budget, .host_limit = host_limit, .swap_dir = swap_dir, .strict = strict},
            plan);
        limit.warn = std::move(warn);
        limit.fail = Raise;
        return Options{ToSubject(subject), std::move(limit)};
      }));

  py::class_<Limited>(module, "Limited")
      .def_property_readonly(
          "profile", Released([](Limited& self) { return Access::Wrap(self.limit->profile()); }),
          "The largest step measured so far, if there is one.")
      .def_property_readonly(
          "plan", Released([](Limited& self) { return Access::Wrap(self.limit->plan()); }),
          "The plan that steps follow, if there is one yet.")
      .def_property_readonly(
          "peak_bytes", [](Limited& self) { return self.limit->peak_bytes(); },
          "The highest peak of any step so far.")
      .def_property_readonly("_measuring", [](Limited& self) { return self.limit->measuring(); })
      .def_property_readonly("_last_step",
                             Released([](Limited& self) { return self.limit->last_step(); }));

  py::class_<Standing, Limited>(module, "Limit")
      .def(py::init<Options>())
      .def(
          "_impose", [](Standing& self) { OrThrow(self.limit->Impose()); }, WithoutGil())
      .def(
          "_remove", [](Standing& self, bool recall) { self.limit->Remove(recall); }, WithoutGil());

  py::class_<Block, Limited>(module, "Budget")
      .def(py::init<Options>())
      .def(
          "__enter__", [](Block& self) -> Block& { return OrThrow(self.limit->BeginStep()), self; },
          py::return_value_policy::reference, WithoutGil())
      .def("__exit__", [](Block& self, py::handle kind, py::handle, py::handle) {
        const bool failed = !kind.is_none();
        const py::gil_scoped_release no_gil;
        const absl::Status verdict = self.limit->EndStep();
        if (!failed) OrThrow(verdict);
      });

  using Paused = std::optional<LimitsPaused>;
  struct Pause {
    Paused paused;
  };
  py::class_<Pause>(module, "Paused")
      .def(py::init())
      .def(
          "__enter__", [](Pause& self) { self.paused.emplace(); }, WithoutGil())
      .def("__exit__", [](Pause& self, const py::args&) { self.paused.reset(); });
}

void BeginPass(const py::tuple& arguments) {
  Follower* follower = Follower::Engaged();
  if (follower == nullptr || !follower->pass_over() || !c10::GradMode::is_enabled()) return;
  bool trains = arguments.empty();
  int64_t input_bytes = 0;
  for (const py::handle argument : arguments) {
    if (!THPVariable_Check(argument.ptr())) continue;
    const at::Tensor& tensor = THPVariable_Unpack(argument.ptr());
    trains |= tensor.requires_grad();
    if (IsPlain(tensor) && TrainedLeaf(tensor) == nullptr) {
      input_bytes += static_cast<int64_t>(tensor.nbytes());
    }
  }
  const py::gil_scoped_release no_gil;
  if (trains) follower->BeginPass(input_bytes);
}

// Each byte crosses it several times.
class SlowLink final : public Link {
 public:
  SlowLink(std::unique_ptr<Link> inner, double times) : inner_(std::move(inner)), times_(times) {}

  void Follow(Way way, std::span<const c10::Stream> streams) override {
    inner_->Follow(way, streams);
  }
  Ticket Copy(Way way, void* to, const void* from, int64_t bytes) override {
    for (auto left = static_cast<int64_t>((times_ - 1) * static_cast<double>(bytes)); left > 0;
         left -= bytes) {
      inner_->Copy(way, to, from, std::min(left, bytes));
    }
    return inner_->Copy(way, to, from, bytes);
  }
  void Await(Ticket ticket, c10::Stream stream) override { inner_->Await(ticket, stream); }
  void Finish() override { inner_->Finish(); }

 private:
  std::unique_ptr<Link> inner_;
  double times_;
};

void BindHooks(py::module_& module) {
  module.def("mark_phase",
             [](const std::string& name) { MarkPhase(OrThrow(ParseName<Phase>(name))); });
  module.def("after_optimizer", &AfterOptimizer, WithoutGil());
  module.def("begin_pass", &BeginPass, py::arg("arguments") = py::tuple());
  module.def("begin_function", &Follower::BeginPythonFunction);
  module.def("in_backward", [] { return CurrentBackwardPass() >= 0; });
  module.def("limit_bytes", []() -> std::optional<int64_t> {
    const Follower* follower = Follower::Engaged();
    return follower != nullptr ? std::optional(follower->limit_bytes()) : std::nullopt;
  });
  module.def("cut_list", [](const std::vector<int64_t>& bytes, c10::Device device) {
    return CutList(bytes, device.type());
  });
  module.def("promise", [](const c10::Storage& storage, bool for_life) {
    Pager::Promise(storage, for_life ? Lease::kLife : Lease::kAlias);
  });
  module.def("unhook",
             [](torch::autograd::SavedVariable& saved) { Unhook(saved, Unhooking::kAlways); });
  module.def("unhook_originals", [](py::handle context) {
    for (auto& saved : reinterpret_cast<THPFunction*>(context.ptr())->saved_variables) {
      Unhook(saved, Unhooking::kIfOriginalLives);
    }
  });

  // For benchmarks.
  module.def("slow_link", [](const at::Tensor& on, double times) {
    Follower::For(on.device()).WithMemory([&](Allocator& /*allocator*/, Pager& pager) {
      pager.ExchangeLink(std::make_unique<SlowLink>(Backend::For(on.device()).MakeLink(), times));
    });
  });
  module.def("time_alone", [](c10::Device device, const py::function& work) {
    return TimeAlone(device, [&] { work(); });
  });
}

}  // namespace

void BindLimits(py::module_& module) {
  Lock::without_interpreter = [](absl::FunctionRef<void()> wait) {
    std::optional<py::gil_scoped_release> no_gil;
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) no_gil.emplace();
    wait();
  };
  Follower::has_attributes = HasAttributes;

  py::class_<Locator>(module, "Locator")
      .def(py::init())
      .def("add_root", &Locator::AddRoot)
      .def("roots", &Locator::Roots)
      .def("clear", &Locator::Clear)
      .def_property_readonly("saw_checkpoint", &Locator::saw_checkpoint);
  BindClasses(module);
  BindHooks(module);
}

}  // namespace lowtide::core
