#include "python/regions.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "api/access.h"
#include "graph/names.h"
#include "planner/partition/candidates.h"
#include "planner/partition/choice.h"
#include "python/share.h"
#include "runtime/hooks/dispatcher.h"
#include "runtime/memory/backend.h"

namespace lowtide::core {
namespace {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;
using Indices = std::vector<int>;

std::vector<ValueId> ToIds(const Indices& indices) { return {indices.begin(), indices.end()}; }

Indices ToIndices(const std::vector<ValueId>& ids) {
  Indices indices;
  for (const ValueId id : ids) indices.push_back(id.index);
  return indices;
}

class PythonPartitioner final : public Partitioner {
 public:
  explicit PythonPartitioner(py::object object) : object_(Share(std::move(object))) {}

  void BeginStep(int64_t budget_bytes, int64_t start_bytes, bool measuring) override {
    const py::gil_scoped_acquire gil;
    object_->attr("begin_step")(budget_bytes, start_bytes, measuring);
  }

  int64_t UnplannedPeakBytes(const Profile& profile) override {
    const py::gil_scoped_acquire gil;
    // What was measured before the partitions changed is better than an estimate.
    if (const py::object known = object_->attr("known_peak_bytes")(); !known.is_none()) {
      return known.cast<int64_t>();
    }
    const std::vector<RegionUse> uses = Uses(/*timed=*/false);
    const auto changed = [](const RegionUse& use) { return use.saved.has_value(); };
    return std::ranges::any_of(uses, changed) ? UnpartitionedPeakBytes(profile, uses)
                                              : PeakBytes(profile);
  }

  bool Revise(const Profile& profile, const PlanOptions& options) override {
    const py::gil_scoped_acquire gil;
    const py::cpp_function fits([&] {
      const absl::StatusOr<Plan> plan = MakePlan(profile, options);
      return plan.ok() && plan->peak_bytes <= options.budget_bytes;
    });
    const py::cpp_function choose([&] {
      std::vector<std::optional<Indices>> chosen;
      for (const Saved& saved : ChoosePartitions(profile, Uses(/*timed=*/true), options)) {
        chosen.push_back(saved ? std::optional(ToIndices(*saved)) : std::nullopt);
      }
      return chosen;
    });
    return object_->attr("revise")(UnplannedPeakBytes(profile), fits, choose).cast<bool>();
  }

  bool Compiled() override {
    const py::gil_scoped_acquire gil;
    return object_->attr("compiled").cast<bool>();
  }

  std::vector<PlannedPartition> Partitions() override {
    const py::gil_scoped_acquire gil;
    return object_->attr("partitions")().cast<std::vector<PlannedPartition>>();
  }

 private:
  std::vector<RegionUse> Uses(bool timed) const {
    const py::gil_scoped_acquire gil;
    std::vector<RegionUse> uses;
    for (const py::handle use : object_->attr("uses")(timed)) {
      auto [joint, saved] = use.cast<std::pair<std::shared_ptr<Joint>, std::optional<Indices>>>();
      uses.push_back({std::move(joint), saved ? Saved(ToIds(*saved)) : std::nullopt});
    }
    return uses;
  }

  std::shared_ptr<py::object> object_;
};

void AddValue(Joint& joint, const std::string& kind, const std::string& dtype, int64_t bytes,
              bool saved, bool stable) {
  Value& value = joint.graph.values.emplace_back();
  value.kind = OrThrow(ParseName<Kind>(kind));
  value.dtype = ParseDtype(dtype);
  value.bytes = bytes;
  value.saved = saved;
  value.stable = stable;
}

void AddOp(Joint& joint, bool forward, Fusion fusion, bool rerunnable, double seconds,
           const Indices& inputs, const Indices& outputs) {
  for (const int output : outputs) {
    joint.graph.values.at(output).producer = joint.graph.end();
    joint.graph.values.at(output).recomputable = rerunnable;
  }
  Op& op = joint.graph.ops.emplace_back();
  op.phase = forward ? Phase::kForward : Phase::kBackward;
  op.device_seconds = seconds;
  op.inputs = ToIds(inputs);
  op.outputs = ToIds(outputs);
  joint.fusion.push_back(fusion);
}

}  // namespace

std::shared_ptr<Partitioner> ToPartitioner(const py::object& object) {
  return std::make_shared<PythonPartitioner>(object);
}

void BindRegions(py::module_& module) {
  module.def("intercepting", &Intercepting);
  module.def("unintercepted", [](const py::function& function) {
    const Unintercepted unseen;
    return function();
  });

  py::enum_<Fusion>(module, "Fusion")
      .value("NONE", Fusion::kNone)
      .value("POINTWISE", Fusion::kPointwise)
      .value("RANDOM", Fusion::kRandom)
      .value("REDUCTION", Fusion::kReduction);
  py::class_<Partition>(module, "Partition")
      .def_property_readonly("saved", [](const Partition& self) { return ToIndices(self.saved); })
      .def_readonly("saved_bytes", &Partition::saved_bytes)
      .def_readonly("forward_bytes", &Partition::forward_bytes)
      .def_readonly("backward_bytes", &Partition::backward_bytes)
      .def_property_readonly("peak_bytes", &Partition::peak_bytes);
  py::class_<Joint, std::shared_ptr<Joint>>(module, "Joint")
      .def(py::init([](c10::Device device, double bytes_per_second) {
        return Joint{.graph = {},
                     .fusion = {},
                     .bytes_per_second = bytes_per_second,
                     .tuning_bytes = device.is_cuda() ? Backend::For(device).TuningBytes() : 0};
      }))
      .def_readonly("tuning_bytes", &Joint::tuning_bytes)
      .def("add_value", &AddValue)
      .def("add_op", &AddOp)
      .def("weigh",
           [](const Joint& joint, const std::optional<Indices>& saved) {
             const JointCosts costs(joint);
             return saved ? costs.Weigh(ToIds(*saved)) : costs.PyTorchPartition();
           })
      .def("leanest", &LeanestPartition, WithoutGil());

  py::class_<PlannedPartition>(module, "PlannedPartition")
      .def(py::init<uint64_t, std::vector<int32_t>, std::vector<int64_t>,
                    std::optional<std::vector<std::string>>>())
      .def_readonly("region", &PlannedPartition::region)
      .def_readonly("calls", &PlannedPartition::calls)
      .def_readonly("sizes", &PlannedPartition::sizes)
      .def_readonly("saved", &PlannedPartition::saved);
  module.def("is_for_script", [](const lowtide::Plan& plan) {
    return Access::Data(plan)->model.script_as_written.value_or(false);
  });
  module.def("partitions_of", [](const lowtide::Plan& plan) {
    return Access::Data(plan)->partitions.value_or(std::vector<PlannedPartition>());
  });
}

}  // namespace lowtide::core
