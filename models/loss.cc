#include "models/loss.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cmath>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "models/open.h"
#include "models/values.h"

namespace lowtide::core {
namespace {

using c10::IValue;

// Projects each row on a fixed direction and pulls the result towards 1. A mean, or a mean of
// squares, would be constant after a softmax or a normalization. Autograd keeps only the
// projections, and the gradient is bounded, so that training on noise does not overflow.
at::Tensor Pull(const at::Tensor& output) {
  at::Tensor rows = output.is_complex() ? at::view_as_real(output.resolve_conj()) : output;
  if (rows.dim() < 2) rows = rows.reshape({1, -1});
  const int64_t width = rows.size(-1);
  const at::Tensor direction = at::arange(width, rows.options().dtype(at::kFloat))
                                   .cos()
                                   .div(std::sqrt(static_cast<double>(width)))
                                   .to(rows.scalar_type());
  return rows.matmul(direction).to(at::kFloat).sub(1).square().log1p().mean();
}

at::Tensor OfOutputAlone(const IValue& output, const std::function<void()>& on_stand_in) {
  std::vector<at::Tensor> tensors = TensorsIn(output);
  if (output.isGenericDict()) {
    for (const auto& entry : output.toGenericDict()) {
      if (entry.key().isString() && entry.key().toStringRef() == "loss" &&
          entry.value().isTensor()) {
        tensors = {entry.value().toTensor()};
      }
    }
  }
  std::erase_if(tensors,
                [](const at::Tensor& each) { return !each.requires_grad() || each.numel() == 0; });
  if (tensors.size() == 1 && tensors[0].dim() == 0 && !tensors[0].is_complex()) return tensors[0];

  if (!tensors.empty()) on_stand_in();
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  at::Tensor loss;
  for (const at::Tensor& tensor : tensors) {
    loss = loss.defined() ? loss.add(Pull(tensor)) : Pull(tensor);
  }
  return loss;
}

at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& target) {
  if (target.is_floating_point()) return at::cross_entropy_loss(logits, target);
  const at::Tensor classes = target.to(at::kLong);
  const bool classes_last =
      logits.dim() > 2 && logits.sizes().slice(0, logits.dim() - 1) == classes.sizes();
  return classes_last ? at::cross_entropy_loss(logits.flatten(0, -2), classes.flatten())
                      : at::cross_entropy_loss(logits, classes);
}

at::Tensor AgainstTarget(const std::string& name, const IValue& output,
                         const std::vector<IValue>& targets) {
  if (targets.empty()) throw std::invalid_argument("The batch has no target. Pass --target SPEC.");
  if (targets.size() != 1 || !targets[0].isTensor()) {
    throw std::invalid_argument("The target has to be one tensor.");
  }
  const at::Tensor& target = targets[0].toTensor();
  for (const at::Tensor& tensor : TensorsIn(output)) {
    if (!tensor.is_floating_point()) continue;
    if (name == "cross-entropy" || (name.empty() && !target.is_floating_point())) {
      return CrossEntropy(tensor, target);
    }
    // PyTorch would broadcast, which is seldom what was meant.
    if (tensor.sizes() != target.sizes()) {
      throw std::invalid_argument("The target needs the shape of the output.");
    }
    const at::Tensor real = target.is_floating_point() ? target : target.to(at::kFloat);
    return name == "bce" ? at::binary_cross_entropy_with_logits(tensor, real)
                         : at::mse_loss(tensor, real);
  }
  return {};
}

absl::StatusOr<Loss> FromFile(const std::string& path, c10::Device device) {
  LOWTIDE_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                           OpenModel({.path = path, .device = device}, nullptr));
  return [model](const IValue& output, std::vector<IValue> inputs, const auto& /*on_stand_in*/) {
    inputs.insert(inputs.begin(), output);
    absl::StatusOr<std::vector<IValue>> arguments = model->Bind(std::move(inputs));
    if (!arguments.ok()) throw std::invalid_argument(std::string(arguments.status().message()));
    const IValue loss = model->Forward(*std::move(arguments));
    if (!loss.isTensor() || loss.toTensor().numel() != 1) {
      throw std::invalid_argument(
          absl::StrCat("It returns ", Describe(loss), ", not a tensor with one element."));
    }
    return loss.toTensor();
  };
}

std::string LossWord(const std::string& name) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(name), {{"_", "-"}});
}

}  // namespace

bool IsNamedLoss(const std::string& name) {
  const std::string word = LossWord(name);
  return word == "cross-entropy" || word == "mse" || word == "bce";
}

absl::StatusOr<Loss> MakeLoss(const std::string& name, bool may_have_target, c10::Device device) {
  if (IsNamedLoss(name) && !may_have_target) {
    return absl::InvalidArgumentError(
        absl::StrCat("--loss ", name, " needs a target. Pass --target SPEC."));
  }
  if (name.empty() || IsNamedLoss(name)) {
    return [word = LossWord(name)](const IValue& output, const std::vector<IValue>& targets,
                                   const std::function<void()>& on_stand_in) {
      return word.empty() && targets.empty() ? OfOutputAlone(output, on_stand_in)
                                             : AgainstTarget(word, output, targets);
    };
  }
  if (std::error_code ignored; std::filesystem::exists(name, ignored))
    return FromFile(name, device);
  return absl::InvalidArgumentError(absl::StrCat(
      "There is no loss '", name, "'. Use cross-entropy, mse, bce or a TorchScript file."));
}

}  // namespace lowtide::core
