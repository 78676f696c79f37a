#include "models/flat_graph.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "models/values.h"

namespace lowtide::core {
namespace {

namespace jit = torch::jit;

constexpr int64_t kMaxNodes = 5'000'000;

// The running interpreter gives away nothing but source ranges. So each node's call stack starts
// with a range that has no text, and has the module's path for a file name.
jit::SourceRange ModuleMarker(const std::string& path) {
  return {std::make_shared<jit::Source>(std::string_view(), path, 0), 0, 0};
}

std::optional<std::string> MarkedModule(const jit::SourceRange& range) {
  if (!range.source() || range.source()->size() != 0) return std::nullopt;
  return range.source()->filename();
}

class Inliner {
 public:
  absl::Status Run(jit::Function& method, jit::Graph& graph) {
    paths_[graph.inputs().front()] = "";
    calls_.push_back({&method, {}, ""});
    return Expand(*graph.block());
  }

 private:
  struct Call {
    jit::Function* function;
    jit::SourceRange site;
    std::string module;
  };

  absl::Status Expand(jit::Block& block) {
    return Expand(block.param_node()->next(), block.return_node());
  }

  absl::Status Expand(jit::Node* begin, const jit::Node* end) {
    const jit::InlinedCallStackPtr stack = CallStack();
    for (jit::Node* next = begin; next != end;) {
      jit::Node* node = std::exchange(next, next->next());
      if (++node_count_ > kMaxNodes || std::ssize(calls_) > kMaxNesting) {
        return absl::InvalidArgumentError(
            absl::StrCat("The model is past the limit of ", kMaxNodes, " nodes and ", kMaxNesting,
                         " nested calls. Script its loops instead of tracing them."));
      }
      node->setCallStack(stack);
      if (node->kind() == c10::prim::GetAttr && paths_.contains(node->input())) {
        const std::string& owner = paths_[node->input()];
        std::string path = absl::StrCat(owner, owner.empty() ? "" : ".", node->s(c10::attr::name));
        if (node->output()->type()->is_module()) paths_[node->output()] = std::move(path);
      }
      for (jit::Block* block : node->blocks()) LOWTIDE_RETURN_IF_ERROR(Expand(*block));
      if (jit::GraphFunction* callee = Callee(*node)) {
        LOWTIDE_RETURN_IF_ERROR(Inline(*node, *callee));
      }
    }
    return absl::OkStatus();
  }

  // Null for anything but a call to TorchScript code that is known before the run.
  static jit::GraphFunction* Callee(jit::Node& node) {
    if (node.kind() == c10::prim::CallFunction) {
      return jit::tryToGraphFunction(
          *node.input(0)->type()->expectRef<c10::FunctionType>().function());
    }
    if (node.kind() != c10::prim::CallMethod) return nullptr;
    const auto type = node.input(0)->type()->cast<c10::ClassType>();
    return type ? jit::tryToGraphFunction(type->getMethod(node.s(c10::attr::name))) : nullptr;
  }

  absl::Status Inline(jit::Node& call, jit::GraphFunction& callee) {
    const bool is_method = call.kind() == c10::prim::CallMethod;
    const auto path = paths_.find(call.input(0));
    std::string module = path != paths_.end() ? path->second : calls_.back().module;

    jit::Node* before = call.prev();
    const jit::WithInsertPoint here(&call);
    const std::vector<jit::Value*> results = jit::insertGraph(
        *call.owningGraph(), *callee.graph(), call.inputs().slice(is_method ? 0 : 1));
    for (size_t i = 0; i < results.size(); ++i) call.output(i)->replaceAllUsesWith(results[i]);

    calls_.push_back({&callee, call.sourceRange(), std::move(module)});
    LOWTIDE_RETURN_IF_ERROR(Expand(before->next(), &call));
    calls_.pop_back();
    call.destroy();
    return absl::OkStatus();
  }

  jit::InlinedCallStackPtr CallStack() const {
    jit::InlinedCallStackPtr stack;
    for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
      const bool outermost = &*call == &calls_.front();
      const jit::SourceRange site = outermost ? ModuleMarker(calls_.back().module) : call->site;
      stack = stack ? c10::make_intrusive<jit::InlinedCallStack>(stack, call->function, site)
                    : c10::make_intrusive<jit::InlinedCallStack>(call->function, site);
    }
    return stack;
  }

  absl::flat_hash_map<const jit::Value*, std::string> paths_;  // Of the values that are modules.
  std::vector<Call> calls_;
  int64_t node_count_ = 0;
};

// Picks the innermost line that is not PyTorch's own, or else the innermost.
class SourceLine {
 public:
  // From the innermost range outwards.
  void Consider(const jit::SourceRange& serialized) {
    if (settled_) return;
    const jit::SourceRange range = serialized.findSourceRangeThatGenerated().value_or(serialized);
    const auto place = range.file_line_col();
    if (!place || std::get<0>(*place).empty()) return;
    const std::string& file = std::get<0>(*place);
    Offer(file, std::to_string(std::get<1>(*place)));
    // A traced node's text is the Python stack, in lines of "file(line): function".
    if (settled_ || range.start() != 0) return;
    const std::string text = range.source()->text_str().str();
    if (!text.starts_with(file)) return;
    for (const absl::string_view frame : absl::StrSplit(text, '\n')) {
      const size_t close = frame.rfind("): ");
      const size_t open = frame.rfind('(', close);
      if (settled_ || close == absl::string_view::npos || open == absl::string_view::npos) return;
      // Further out is the code that started the trace.
      if (absl::StrContains(frame, "/torch/jit/")) return;
      Offer(frame.substr(0, open), frame.substr(open + 1, close - open - 1));
    }
  }

  const std::string& text() const { return text_; }

 private:
  void Offer(absl::string_view file, absl::string_view line) {
    settled_ =
        !absl::StrContains(file, "-packages/torch/") && !absl::StrContains(file, "/torch/nn/");
    if (settled_ || text_.empty())
      text_ = absl::StrCat(file.substr(file.rfind('/') + 1), ":", line);
  }

  std::string text_;
  bool settled_ = false;
};

// `stack` has the outermost range first.
Location Locate(const std::vector<jit::SourceRange>& stack) {
  Location location;
  SourceLine line;
  for (auto range = stack.rbegin(); range != stack.rend(); ++range) {
    if (std::optional<std::string> module = MarkedModule(*range)) {
      location.module = *std::move(module);
    } else {
      line.Consider(*range);
    }
  }
  location.source = line.text();
  return location;
}

}  // namespace

absl::StatusOr<std::shared_ptr<jit::Graph>> Flatten(jit::Function& method) {
  std::shared_ptr<jit::Graph> graph = jit::toGraphFunction(method).graph()->copy();
  LOWTIDE_RETURN_IF_ERROR(Inliner().Run(method, *graph));
  return graph;
}

Location LocateNode(const jit::Node& node) {
  std::vector<jit::SourceRange> stack;
  if (const auto calls = node.callstack()) {
    for (const jit::InlinedCallStackEntry& call : (*calls)->vec())
      stack.push_back(std::get<1>(call));
  }
  stack.push_back(node.sourceRange());
  return Locate(stack);
}

Location LocateRunningNode() {
  std::vector<jit::SourceRange> stack;
  for (jit::StackEntry& entry : jit::currentCallstack()) stack.push_back(std::move(entry.range));
  return Locate(stack);
}

}  // namespace lowtide::core
