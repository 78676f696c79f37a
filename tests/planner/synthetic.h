// Made-up training steps, with the shapes of trouble that real ones have.

#ifndef LOWTIDE_TESTS_PLANNER_SYNTHETIC_H_
#define LOWTIDE_TESTS_PLANNER_SYNTHETIC_H_

#include <cstdint>
#include <string>
#include <vector>

#include "graph/profile.h"

namespace lowtide::core {

// Records a forward pass, then derives backward, lifetimes and memory as autograd would.
class StepBuilder {
 public:
  struct Call {
    std::string name;
    double seconds = 0;
    std::vector<ValueId> inputs{};
    std::vector<int64_t> output_bytes{};  // The gradient flows through the first.
    std::vector<ValueId> saved_inputs{};
    std::vector<int> saved_outputs{};
    bool in_place = false;  // The first output overwrites the first input.
    int64_t workspace_bytes = 0;
  };

  explicit StepBuilder(const std::string& device_type);

  ValueId Input(int64_t bytes);
  ValueId Parameter(int64_t bytes);
  // Returns the first output. The others follow it in order.
  ValueId Add(const Call& call);
  // The program holds the value until the end of forward.
  void Cache(ValueId value) { cached_.push_back(value); }
  Value& operator[](ValueId value) { return profile_.graph[value]; }

  // With `updates`, an optimizer with state follows backward, and everything can be paged.
  Profile Finish(bool updates = false);

 private:
  ValueId NewValue(Kind kind, int64_t bytes, OpId producer);
  OpId NewOp(const std::string& name, Phase phase, double seconds, std::vector<ValueId> inputs);
  void AddBackward();
  void AddUpdate();
  void SetLifetimes(OpId turn);
  void SetMemory();

  Profile profile_;
  std::vector<Call> calls_;
  std::vector<ValueId> cached_;
};

// With the sizes and speeds of BERT-large or GPT-2 under autocast on a data-centre GPU.
Profile Transformer(int layers, bool language_model, const std::string& device_type = "cuda",
                    bool updates = false);
// Likewise ResNet-50, with `blocks` in each of its four stages.
Profile ResNet(int blocks, const std::string& device_type = "cuda");
// Branches, in-place and multi-output ops, and values that cannot be recomputed or held.
Profile RandomStep(uint32_t seed, int forward_ops, const std::string& device_type,
                   bool updates = false);

}  // namespace lowtide::core

#endif  // LOWTIDE_TESTS_PLANNER_SYNTHETIC_H_
