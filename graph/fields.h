// The fields of profile and plan files. One list serves both reading and writing: `visit` is called
// with each field's name and member. A field added later must be optional, so that old files open.

#ifndef LOWTIDE_GRAPH_FIELDS_H_
#define LOWTIDE_GRAPH_FIELDS_H_

#include <concepts>
#include <type_traits>

#include "graph/graph.h"
#include "graph/lifetime.h"
#include "graph/plan.h"
#include "graph/profile.h"

namespace lowtide::core {

// `Record`, const or not.
template <typename T, typename Record>
concept Is = std::same_as<std::remove_const_t<T>, Record>;

// For a field that is left out of a file if it has no value.
template <typename Optional>
void VisitIfSet(const char* name, Optional& member, auto&& visit) {
  if (!std::is_const_v<Optional> || member) visit(name, member);
}

void VisitFields(Is<ModelInfo> auto& model, auto&& visit) {
  visit("name", model.name);
  visit("fingerprint", model.fingerprint);
  VisitIfSet("script_as_written", model.script_as_written, visit);
}

void VisitFields(Is<HostLink> auto& link, auto&& visit) {
  visit("out_bytes_per_second", link.out_bytes_per_second);
  visit("in_bytes_per_second", link.in_bytes_per_second);
  visit("latency_seconds", link.latency_seconds);
}

void VisitFields(Is<DeviceInfo> auto& device, auto&& visit) {
  visit("type", device.type);
  visit("name", device.name);
  visit("capacity_bytes", device.capacity_bytes);
  visit("host_limit_bytes", device.host_limit_bytes);
  VisitIfSet("host_capacity_bytes", device.host_capacity_bytes, visit);
  visit("link", device.link);
}

void VisitFields(Is<Span> auto& span, auto&& visit) {
  visit("begin", span.begin);
  visit("end", span.end);
}

void VisitFields(Is<Shortcut> auto& shortcut, auto&& visit) {
  visit("inputs", shortcut.inputs);
  visit("time_share", shortcut.time_share);
}

void VisitFields(Is<TensorType> auto& type, auto&& visit) {
  visit("dtype", type.dtype);
  visit("shape", type.shape);
}

void VisitFields(Is<Op> auto& op, auto&& visit) {
  visit("name", op.name);
  visit("phase", op.phase);
  visit("module", op.module);
  visit("source", op.source);
  visit("tensors", op.arguments);
  VisitIfSet("unlisted_tensors", op.unlisted_arguments, visit);
  visit("forward_op", op.forward_op);
  visit("signature", op.signature);
  visit("inputs", op.inputs);
  visit("outputs", op.outputs);
  VisitIfSet("shortcut", op.shortcut, visit);
  visit("device_seconds", op.device_seconds);
  visit("host_seconds", op.host_seconds);
  visit("alone_seconds", op.alone_seconds);
  visit("start_bytes", op.start_bytes);
  visit("peak_bytes", op.peak_bytes);
  visit("end_bytes", op.end_bytes);
}

void VisitFields(Is<Value> auto& value, auto&& visit) {
  visit("kind", value.kind);
  visit("name", value.name);
  visit("dtype", value.dtype);
  visit("shape", value.shape);
  visit("bytes", value.bytes);
  visit("producer", value.producer);
  visit("overwrites", value.overwrites);
  visit("released", value.released);
  visit("unpacked", value.unpacked);
  visit("freed", value.freed);
  visit("saved", value.saved);
  visit("recomputable", value.recomputable);
  visit("stable", value.stable);
  VisitIfSet("paging", value.paging, visit);
  visit("measured_swap_seconds", value.swap_seconds);
}

void VisitFields(Is<Lifetime> auto& lifetime, auto&& visit) {
  visit("first_forward_use", lifetime.first_forward_use);
  visit("last_forward_use", lifetime.last_forward_use);
  visit("first_backward_use", lifetime.first_backward_use);
  visit("last_backward_use", lifetime.last_backward_use);
  visit("idle_seconds", lifetime.idle_seconds);
  visit("swap_seconds", lifetime.swap_seconds);
}

void VisitFields(Is<StepTime> auto& step, auto&& visit) {
  visit("forward_seconds", step.forward_seconds);
  visit("loss_seconds", step.loss_seconds);
  visit("backward_seconds", step.backward_seconds);
  visit("optimizer_seconds", step.optimizer_seconds);
}

void VisitFields(Is<GradientReady> auto& gradient, auto&& visit) {
  visit("name", gradient.name);
  visit("bytes", gradient.bytes);
  visit("op", gradient.op);
}

void VisitFields(Is<Prediction> auto& prediction, auto&& visit) {
  visit("measured_on", prediction.measured_on);
  visit("batch_ratio", prediction.batch_ratio);
  visit("caveats", prediction.caveats);
}

void VisitFields(Is<Profile> auto& profile, auto&& visit) {
  visit("model", profile.model);
  visit("device", profile.device);
  visit("torch_version", profile.torch_version);
  visit("mode", profile.mode);
  VisitIfSet("prediction", profile.prediction, visit);
  visit("steps", profile.steps);
  visit("ops", profile.graph.ops);
  visit("values", profile.graph.values);
  visit("gradients", profile.gradients);
}

void VisitFields(Is<PlannedOp> auto& op, auto&& visit) {
  visit("signature", op.signature);
  visit("need_bytes", op.need_bytes);
}

void VisitFields(Is<PlannedValue::Reader> auto& reader, auto&& visit) {
  visit("op", reader.op);
  visit("input", reader.input);
}

void VisitFields(Is<PlannedValue> auto& value, auto&& visit) {
  visit("id", value.id);
  visit("producer", value.producer);
  visit("output", value.output);
  VisitIfSet("reader", value.reader, visit);
  visit("bytes", value.bytes);
  visit("method", value.method);
  visit("cost_seconds", value.cost_seconds);
}

void VisitFields(Is<Action> auto& action, auto&& visit) {
  visit("op", action.op);
  visit("verb", action.verb);
  visit("value", action.value);
}

void VisitFields(Is<PlannedPartition> auto& partition, auto&& visit) {
  visit("region", partition.region);
  visit("calls", partition.calls);
  visit("sizes", partition.sizes);
  visit("saved", partition.saved);
}

void VisitFields(Is<Plan> auto& plan, auto&& visit) {
  visit("model", plan.model);
  visit("device_type", plan.device_type);
  visit("strategy", plan.strategy);
  visit("budget_bytes", plan.budget_bytes);
  visit("peak_bytes", plan.peak_bytes);
  visit("step_seconds", plan.step_seconds);
  visit("host_bytes", plan.host_bytes);
  visit("lower_bound_seconds", plan.lower_bound_seconds);
  visit("unplanned_peak_bytes", plan.unplanned_peak_bytes);
  visit("unplanned_step_seconds", plan.unplanned_step_seconds);
  visit("start_bytes", plan.start_bytes);
  VisitIfSet("pages", plan.pages, visit);
  VisitIfSet("passes", plan.passes, visit);
  VisitIfSet("partitions", plan.partitions, visit);
  visit("values", plan.values);
  visit("actions", plan.actions);
  visit("ops", plan.ops);
}

}  // namespace lowtide::core

#endif  // LOWTIDE_GRAPH_FIELDS_H_
