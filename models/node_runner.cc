#include "models/node_runner.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>
#include <chrono>
#include <sstream>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "models/errors.h"
#include "models/values.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;
using c10::IValue;
using Values = at::ArrayRef<jit::Value*>;

// The listing of a graph, and what ties it to the graph.
class Lister {
 public:
  explicit Lister(jit::Graph& graph) {
    folded_[graph.inputs().front()] = "self";
    Add(*graph.block(), 0);
    listing_.returned = Names(graph.outputs());
    FindLastUses(*graph.block());
  }

  Listing& listing() { return listing_; }

  // Null for a node that is written where it is used.
  ListedNode* Find(const jit::Node* node) {
    const auto row = rows_.find(node);
    return row == rows_.end() ? nullptr : &listing_.nodes[static_cast<size_t>(row->second)];
  }

  // The values that nothing needs once `node` has run.
  const std::vector<const jit::Value*>& DeadAfter(const jit::Node* node) { return dead_[node]; }

 private:
  std::string Names(Values values) const {
    return absl::StrJoin(values, ", ", [this](std::string* out, const jit::Value* value) {
      const auto text = folded_.find(value);
      absl::StrAppend(out, text != folded_.end() ? text->second : "%" + value->debugName());
    });
  }

  static std::string Constant(const jit::Value* value) {
    if (value->type()->kind() == c10::TypeKind::FunctionType) return value->type()->str();
    const IValue constant = jit::toIValue(value).value_or(IValue());
    if (!TensorsIn(constant).empty()) return absl::StrCat("<", Describe(constant), ">");
    if (constant.isString()) return absl::StrCat("\"", constant.toStringRef(), "\"");
    if (constant.isDouble()) return absl::StrCat(constant.toDouble());
    std::ostringstream text;
    text << constant;
    return text.str();
  }

  bool Fold(jit::Node& node) {
    const bool on_folded = std::ranges::all_of(
        node.inputs(), [this](const jit::Value* input) { return folded_.contains(input); });
    std::string text;
    if (node.kind() == prim::Constant) {
      text = Constant(node.output());
    } else if (node.kind() == prim::GetAttr && on_folded) {
      text = absl::StrCat(Names(node.inputs()), ".", node.s(c10::attr::name));
    } else if (node.kind() == prim::ListConstruct && on_folded && !node.inputs().empty()) {
      text = absl::StrCat("[", Names(node.inputs()), "]");
    } else {
      return false;
    }
    folded_[node.output()] = std::move(text);
    return true;
  }

  void AddRow(std::string kind, std::string text, int depth, Location location = {}) {
    ListedNode& row = listing_.nodes.emplace_back();
    row.kind = std::move(kind);
    row.text = std::move(text);
    row.depth = depth;
    row.module = std::move(location.module);
    row.source = std::move(location.source);
  }

  void Add(jit::Block& block, int depth) {
    for (jit::Node* node : block.nodes()) {
      if (!Fold(*node)) {
        const std::string kind = node->kind().toQualString();
        const std::string outputs = Names(node->outputs());
        const bool named = node->hasAttribute(c10::attr::name);
        rows_[node] = std::ssize(listing_.nodes);
        AddRow(kind,
               absl::StrCat(outputs, outputs.empty() ? "" : " = ", kind,
                            named ? "[" + node->s(c10::attr::name) + "]" : "", "(",
                            Names(node->inputs()), ")"),
               depth, LocateNode(*node));
      }
      for (jit::Block* inner : node->blocks()) {
        const char* arm = inner == node->blocks().front() ? "then" : "else";
        const std::string label = node->kind() == prim::If ? arm : "body";
        const size_t row = listing_.nodes.size();
        AddRow(label, "", depth + 1);
        Add(*inner, depth + 2);
        listing_.nodes[row].text = absl::StrCat(label, "(", Names(inner->inputs()), ") -> (",
                                                Names(inner->outputs()), ")");
      }
      ends_[node] = std::ssize(listing_.nodes) - 1;
    }
    ends_[block.return_node()] = std::ssize(listing_.nodes) - (depth == 0 ? 0 : 1);
  }

  // A use inside a branch or loop counts as one by that whole branch or loop.
  static jit::Node* LastUser(jit::Value& value) {
    jit::Node* last = value.node();
    for (const jit::Use& use : value.uses()) {
      jit::Node* user = use.user;
      while (user->owningBlock() != value.node()->owningBlock()) {
        user = user->owningBlock()->owningNode();
      }
      if (user->isAfter(last)) last = user;
    }
    return last;
  }

  void FindLastUses(jit::Block& block) {
    for (jit::Value* input : block.inputs()) dead_[LastUser(*input)].push_back(input);
    for (jit::Node* node : block.nodes()) {
      for (jit::Value* output : node->outputs()) {
        const jit::Node* last = LastUser(*output);
        dead_[last].push_back(output);
        if (ListedNode* row = Find(node); row != nullptr && output->hasUses()) {
          row->last_use = std::max(row->last_use.value_or(0), ends_[last]);
        }
      }
      for (jit::Block* inner : node->blocks()) FindLastUses(*inner);
    }
  }

  Listing listing_;
  absl::flat_hash_map<const jit::Value*, std::string> folded_;
  absl::flat_hash_map<const jit::Node*, int64_t> rows_;
  absl::flat_hash_map<const jit::Node*, int64_t> ends_;  // The last row of the node and its blocks.
  absl::flat_hash_map<const jit::Node*, std::vector<const jit::Value*>> dead_;
};

// Steps through control flow itself, and gives every other node to the interpreter alone.
class Runner {
 public:
  Runner(Lister& lister, c10::Device device) : lister_(lister), device_(device) {}

  jit::Stack Run(jit::Block& block, jit::Stack arguments) {
    Assign(block.inputs(), std::move(arguments));
    Free(block.param_node());
    for (jit::Node* node : block.nodes()) {
      Assign(node->outputs(), node->blocks().empty() ? RunLeaf(*node) : RunControlFlow(*node));
      Free(node);
      if (ListedNode* row = lister_.Find(node); row != nullptr && measuring_) {
        ++row->runs;
        row->active_bytes = std::max(row->active_bytes, AllocatedBytes(device_));
      }
    }
    jit::Stack results = Read(block.outputs());
    Free(block.return_node());
    return results;
  }

  void StartMeasuring() { measuring_ = true; }

 private:
  jit::Stack Read(Values values) {
    jit::Stack stack;
    for (const jit::Value* value : values) stack.push_back(live_.at(value));
    return stack;
  }

  void Assign(Values values, jit::Stack stack) {
    for (size_t i = 0; i < values.size(); ++i) live_[values[i]] = std::move(stack[i]);
  }

  void Free(const jit::Node* node) {
    for (const jit::Value* value : lister_.DeadAfter(node)) live_.erase(value);
  }

  jit::Stack RunControlFlow(jit::Node& node) {
    jit::Stack stack = Read(node.inputs());
    if (node.kind() == prim::If) return Run(*node.blocks()[stack[0].toBool() ? 0 : 1], {});
    // A loop's inputs are its trip count, its condition and what it carries. Its body takes the
    // trip's number in place of the condition, and gives the next condition there.
    const int64_t trips = stack.front().toInt();
    stack.erase(stack.begin());
    for (int64_t trip = 0; trip < trips && stack.front().toBool(); ++trip) {
      stack.front() = trip;
      stack = Run(*node.blocks().front(), std::move(stack));
    }
    stack.erase(stack.begin());
    return stack;
  }

  const jit::Code& Compiled(jit::Node& node) {
    jit::Code& code = code_[&node];
    if (code) return code;
    const auto graph = std::make_shared<jit::Graph>();
    const auto add_input = [&](jit::Value* input) {
      return graph->addInput()->setType(input->type());
    };
    for (jit::Value* output : graph->appendNode(graph->createClone(&node, add_input))->outputs()) {
      graph->registerOutput(output);
    }
    code = jit::Code(graph, node.kind().toQualString());
    return code;
  }

  // The interpreter pairs the two ends of a `with` block within one run, so they bypass it.
  static void RunWith(const jit::Node& node, jit::Stack& stack) {
    const bool enter = node.kind() == prim::Enter;
    if (!enter) stack.resize(4);  // No exception, value or traceback.
    stack.front().toObjectRef().type()->getMethod(enter ? "__enter__" : "__exit__").run(stack);
  }

  jit::Stack RunLeaf(jit::Node& node) {
    if (node.kind() == prim::Constant) {
      const bool function = node.output()->type()->kind() == c10::TypeKind::FunctionType;
      return {function ? IValue() : jit::toIValue(node.output()).value_or(IValue())};
    }
    const bool with = node.kind() == prim::Enter || node.kind() == prim::Exit;
    const jit::Code* code = with ? nullptr : &Compiled(node);
    jit::Stack stack = Read(node.inputs());
    const int64_t before = AllocatedBytes(device_);
    ResetAllocatorPeak(device_);
    const auto start = std::chrono::steady_clock::now();
    try {
      with ? RunWith(node, stack) : jit::InterpreterState(*code).run(stack);
      Synchronize(device_);
    } catch (const std::exception& error) {
      if (IsOutOfMemory(error)) throw;
      const Location location = LocateNode(node);
      throw StatusError(absl::InvalidArgumentError(absl::StrCat(
          node.kind().toQualString(), Describe(c10::ivalue::Tuple::create(Read(node.inputs()))),
          " failed in ", location.module.empty() ? "the root module" : location.module, " (",
          location.source, "): ", Reason(error))));
    }
    if (ListedNode* row = lister_.Find(&node); row != nullptr && measuring_) {
      row->seconds +=
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      row->output_bytes = std::max(row->output_bytes, AllocatedBytes(device_) - before);
      row->peak_bytes = std::max(row->peak_bytes, AllocatorPeakBytes(device_));
      row->gives_tensors = !TensorsIn(c10::ivalue::Tuple::create(stack)).empty();
      row->shapes = absl::StrJoin(stack, ", ", [](std::string* out, const IValue& value) {
        absl::StrAppend(out, Describe(value));
      });
    }
    return stack;
  }

  Lister& lister_;
  c10::Device device_;
  bool measuring_ = false;
  absl::flat_hash_map<const jit::Value*, IValue> live_;
  absl::flat_hash_map<const jit::Node*, jit::Code> code_;
};

}  // namespace

Listing ListNodes(jit::Graph& graph) { return std::move(Lister(graph).listing()); }

absl::StatusOr<Listing> MeasureNodes(jit::Graph& graph, const std::vector<IValue>& arguments,
                                     c10::Device device) {
  Lister lister(graph);
  LOWTIDE_RETURN_IF_ERROR(Catching([&] {
    const at::NoGradGuard no_grad;
    Runner runner(lister, device);
    runner.Run(*graph.block(), arguments);
    runner.StartMeasuring();
    runner.Run(*graph.block(), arguments);
    return absl::OkStatus();
  }));
  return std::move(lister.listing());
}

}  // namespace lowtide::core
