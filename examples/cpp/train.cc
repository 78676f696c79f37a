// Trains a TorchScript model that maps rows of 64 numbers to rows of 64, with LibTorch's own data
// loader and optimizer, and prints each step's loss.
//
//   lowtide profile model.pt --input 8192x64 --optimizer sgd --device cpu -o profile.json
//   lowtide plan profile.json --budget 50% -o plan.json
//   train model.pt plan.json

#include <lowtide/lowtide.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/data.h>
#include <torch/optim/sgd.h>

#include <cstddef>
#include <cstdio>
#include <exception>
#include <optional>
#include <vector>

namespace {

constexpr size_t kBatchRows = 8192;
constexpr size_t kSteps = 4;

// Noisy points, each to be mapped to its clean form.
class Denoising : public torch::data::datasets::BatchDataset<Denoising, torch::data::Example<>> {
 public:
  torch::data::Example<> get_batch(c10::ArrayRef<size_t> indices) override {
    const torch::Tensor clean = torch::randn({std::ssize(indices), 64});
    return {clean + 0.1 * torch::randn_like(clean), clean};
  }
  std::optional<size_t> size() const override { return kSteps * kBatchRows; }
};

void Train(const char* model_path, const char* plan_path) {
  // TorchScript's optimizer rewrites a model after its first run, into ops that no plan has seen.
  torch::jit::setGraphExecutorOptimize(false);
  torch::manual_seed(0);
  torch::jit::Module model = torch::jit::load(model_path);
  std::vector<torch::Tensor> parameters;
  for (const torch::Tensor& parameter : model.parameters()) parameters.push_back(parameter);
  torch::optim::SGD optimizer(parameters, 0.01);
  auto loader = torch::data::make_data_loader(Denoising(), kBatchRows);

  const auto train_on = [&](const torch::data::Example<>& batch) {
    optimizer.zero_grad();
    const torch::Tensor loss = torch::mse_loss(model({batch.data}).toTensor(), batch.target);
    loss.backward();
    optimizer.step();
    std::printf("loss %.9g\n", loss.item<double>());
  };

  if (plan_path == nullptr) {
    for (const auto& batch : *loader) train_on(batch);
    return;
  }
  lowtide::Budget budget(lowtide::Options{.plan = plan_path, .device = "cpu"});
  for (const auto& batch : *loader) {
    const auto step = budget.Step();
    train_on(batch);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    std::fputs("usage: train MODEL.pt [PLAN.json]\n", stderr);
    return 2;
  }
  try {
    Train(argv[1], argc == 3 ? argv[2] : nullptr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
  return 0;
}
