#include "runtime/split/loss.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/nll_loss_backward.h>
#include <ATen/ops/nll_loss_forward.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <utility>
#include <vector>

#include "runtime/hooks/dispatcher.h"
#include "runtime/split/rows.h"
#include "runtime/view.h"

namespace lowtide::core {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr int64_t kLeastRows = 64;

LossKeeper* loss_keeper = nullptr;

int64_t PieceRows(const at::Tensor& logits) {
  return RowsPerPiece(logits.size(0), static_cast<int64_t>(logits.nbytes()));
}

// What the two nodes of one loss share. They stand where PyTorch's two would, so that gradients
// are added up in the same order.
struct Loss final : torch::CustomClassHolder {
  at::Tensor LogSoftmax() const {
    TORCH_CHECK(logits, "Trying to backward through the graph a second time. Specify ",
                "retain_graph=True if you need to.");
    return at::_log_softmax(logits->Read(), 1, /*half_to_float=*/false);
  }

  // Autocast widens the log-softmax for the loss.
  at::Tensor NllGradient(const at::Tensor& grad, const at::Tensor& log_softmax,
                         const at::Tensor& target) const {
    return at::nll_loss_backward(grad, log_softmax.to(grad.dtype()), target, {}, reduction,
                                 ignore_index, total_weight)
        .to(log_softmax.dtype());
  }

  at::Tensor GradientByRows(const at::Tensor& grad, const at::Tensor& target, bool last) const {
    const at::Tensor donated = last ? logits->Donate() : at::Tensor();
    const at::Tensor source = donated.defined() ? donated : logits->Read();
    at::Tensor result = donated.defined() ? donated : at::empty_like(source);
    const int64_t rows = PieceRows(source);
    for (int64_t begin = 0; begin < source.size(0); begin += rows) {
      const auto piece = [&](const at::Tensor& whole) {
        return whole.dim() == 0 ? whole : whole.slice(0, begin, begin + rows);
      };
      const at::Tensor log_softmax = at::_log_softmax(piece(source), 1, /*half_to_float=*/false);
      at::Tensor out = piece(result);
      at::_log_softmax_backward_data_out(out, NllGradient(piece(grad), log_softmax, piece(target)),
                                         log_softmax, 1, source.scalar_type());
    }
    return result;
  }

  std::unique_ptr<Snapshot> logits;
  int64_t reduction = 0;
  int64_t ignore_index = 0;
  at::Tensor value;  // Until its node has it.
  at::Tensor total_weight;
  // Once backward has been differentiated, other gradients may meet the loss's at the log-softmax.
  bool whole = false;
  variable_list handed_on;  // From one node to the other: the loss's gradient, and the target.
};

void Attach(AutogradContext& context, const c10::intrusive_ptr<Loss>& loss) {
  context.saved_data["loss"] = c10::IValue::make_capsule(loss);
  context.set_materialize_grads(false);
}

Loss& LossOf(AutogradContext& context) {
  return static_cast<Loss&>(*context.saved_data["loss"].toCapsule());
}

// Its output takes no memory. Added to the log-softmax, it gives that its place in the graph.
struct LogSoftmaxByRows : torch::autograd::Function<LogSoftmaxByRows> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const c10::intrusive_ptr<Loss>& loss) {
    Attach(*context, loss);
    at::Tensor place = at::zeros({}, logits.options()).expand(logits.sizes()).tensor_data();
    context->save_for_backward({place});
    return place;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    Loss& loss = LossOf(*context);
    const at::Tensor place = context->get_saved_variables()[0];
    const bool last = !torch::autograd::get_current_graph_task_keep_graph();
    at::Tensor result;
    if (const variable_list handed = std::exchange(loss.handed_on, {}); grads[0].defined()) {
      result = at::_log_softmax_backward_data(grads[0], loss.LogSoftmax().add(place), 1,
                                              place.scalar_type());
    } else if (!handed.empty()) {
      result = loss.GradientByRows(handed[0], handed[1], last);
    }
    if (last) loss.logits = nullptr;
    return {result, {}};
  }
};

struct NllLossByRows : torch::autograd::Function<NllLossByRows> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& place,
                            const at::Tensor& target, const c10::intrusive_ptr<Loss>& loss) {
    Attach(*context, loss);
    context->save_for_backward({place, target});
    return std::move(loss->value);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    Loss& loss = LossOf(*context);
    const variable_list saved = context->get_saved_variables();
    if (!grads[0].defined()) return variable_list(3);
    loss.whole |= c10::GradMode::is_enabled() || !IsPlain(grads[0]);
    at::Tensor result;
    if (loss.whole) {
      result = loss.NllGradient(grads[0], loss.LogSoftmax().add(saved[0]), saved[1]);
    } else {
      loss.handed_on = {grads[0], saved[1]};
    }
    return {result, {}, {}};
  }
};

// The rows' losses go through PyTorch's own reduction, as those of a single class.
void Compute(Loss& loss, const at::Tensor& logits, const at::Tensor& target) {
  const c10::AutoGradMode no_graph(false);
  const int64_t rows = PieceRows(logits);
  std::vector<at::Tensor> losses;
  for (int64_t begin = 0; begin < logits.size(0); begin += rows) {
    losses.push_back(at::compositeimplicitautograd::cross_entropy_loss(
        logits.slice(0, begin, begin + rows), target.slice(0, begin, begin + rows), {},
        at::Reduction::None, loss.ignore_index));
  }
  std::tie(loss.value, loss.total_weight) =
      at::nll_loss_forward(at::cat(losses).neg().unsqueeze(1),
                           target.eq(loss.ignore_index).to(at::kLong), {}, loss.reduction,
                           /*ignore_index=*/1);
}

bool HasRows(const at::Tensor& logits, const at::Tensor& target) {
  return IsPlain(logits) && IsPlain(target) && logits.dim() == 2 && target.dim() == 1 &&
         logits.is_floating_point() && target.scalar_type() == at::kLong &&
         logits.device() == target.device() && logits.size(0) == target.size(0) &&
         logits.size(0) >= kLeastRows && logits.is_contiguous() &&
         !logits._fw_grad(/*level=*/0).defined();
}

at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& target,
                        const std::optional<at::Tensor>& weight, int64_t reduction,
                        c10::SymInt ignore_index, double smoothing) {
  const auto whole = [&] {
    return at::compositeimplicitautograd::cross_entropy_loss_symint(
        logits, target, weight, reduction, ignore_index, smoothing);
  };
  if (!Intercepting() || AnyoneElseWatches() || (weight && weight->defined()) || smoothing != 0 ||
      !HasRows(logits, target) || !loss_keeper->Splits(logits)) {
    return whole();
  }
  const auto loss = c10::make_intrusive<Loss>();
  loss->reduction = reduction;
  loss->ignore_index = ignore_index.expect_int();
  const bool graded = c10::GradMode::is_enabled() && logits.requires_grad();
  // The program's own hooks, such as a checkpoint's, expect to be given all that is saved.
  if (graded && !at::SavedTensorDefaultHooks::get_hooks()) {
    loss->logits = loss_keeper->TakeSnapshot(logits);
  }
  if (graded && !loss->logits) return whole();
  Compute(*loss, logits, target);
  if (!graded) return loss->value;
  return NllLossByRows::apply(LogSoftmaxByRows::apply(logits, loss), target, loss);
}

}  // namespace

void InstallLossKeeper(LossKeeper& keeper) {
  loss_keeper = &keeper;
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
    library.impl("cross_entropy_loss", torch::dispatch(key, TORCH_FN(CrossEntropy)));
  }
}

}  // namespace lowtide::core
