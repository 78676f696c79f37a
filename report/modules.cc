#include "report/modules.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "report/memory.h"

namespace lowtide::core {
namespace {

// Grows a tree in any order, parents first.
class TreeBuilder {
 public:
  size_t Child(size_t parent, const std::string& name) {
    const auto [place, is_new] = places_.try_emplace({parent, name}, modules_.size());
    if (is_new) {
      Module child;
      child.name = name;
      child.path = parent == 0 ? name : absl::StrCat(modules_[parent].path, ".", name);
      child.parent = parent;
      child.depth = modules_[parent].depth + 1;
      modules_.push_back(std::move(child));
    }
    return place->second;
  }

  size_t Find(std::string_view path) {
    size_t module = 0;
    for (int depth = 0; depth < kMaxModuleDepth && !path.empty(); ++depth) {
      const size_t dot = std::min(path.find('.'), path.size());
      module = Child(module, std::string(path.substr(0, dot)));
      path.remove_prefix(std::min(dot + 1, path.size()));
    }
    return module;
  }

  Module& operator[](size_t module) { return modules_[module]; }

  ModuleTree Finish(std::vector<size_t> of_op, std::vector<size_t> of_value) && {
    std::vector<size_t> sizes(modules_.size(), 1);
    for (size_t i = modules_.size(); i-- > 0;) {
      modules_[i].total += modules_[i].own;
      if (i == 0) break;
      modules_[modules_[i].parent].total += modules_[i].total;
      sizes[modules_[i].parent] += sizes[i];
    }

    // Depth first, a module comes right after the subtrees of its elder siblings.
    std::vector<size_t> places(modules_.size(), 0);
    std::vector<size_t> next_child(modules_.size(), 1);
    ModuleTree tree{.modules = std::vector<Module>(modules_.size()),
                    .of_op = std::move(of_op),
                    .of_value = std::move(of_value)};
    for (size_t i = 0; i < modules_.size(); ++i) {
      const size_t parent = modules_[i].parent;
      if (i > 0) {
        places[i] = next_child[parent];
        next_child[parent] += sizes[i];
        next_child[i] = places[i] + 1;
      }
      tree.modules[places[i]] = std::move(modules_[i]);
      tree.modules[places[i]].parent = places[parent];
    }
    for (size_t& module : tree.of_op) module = places[module];
    for (size_t& module : tree.of_value) module = places[module];
    return tree;
  }

 private:
  std::vector<Module> modules_ = std::vector<Module>(1);
  absl::flat_hash_map<std::pair<size_t, std::string>, size_t> places_;
};

// "encoder.weight" belongs to "encoder".
std::string_view OwnerOf(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

ModuleTotals TotalsOf(const Graph& graph, const Value& value, OpId peak_op) {
  ModuleTotals totals;
  if (value.kind == Kind::kParameter && !value.overwrites) totals.parameter_bytes = value.bytes;
  if (value.kind == Kind::kActivation && value.saved) totals.saved_bytes = value.bytes;
  const Span span = PlainSpan(graph, value);
  if (span.begin <= peak_op && peak_op < span.end) {
    totals.peak_bytes = value.bytes;
    const bool passing = value.kind == Kind::kActivation || value.kind == Kind::kInput ||
                         value.kind == Kind::kTemporary;
    if (passing && !IsEvictable(value, peak_op)) totals.held_bytes = value.bytes;
  }
  return totals;
}

std::optional<int> NumberOf(const Module& module) {
  int number = 0;
  const bool plain = std::ranges::all_of(module.name, absl::ascii_isdigit);
  return plain && absl::SimpleAtoi(module.name, &number) ? std::optional(number) : std::nullopt;
}

// "[0-3,7]"
std::string RangeName(std::vector<int> numbers) {
  std::ranges::sort(numbers);
  std::string name;
  for (size_t i = 0; i < numbers.size(); ++i) {
    const bool follows = i > 0 && numbers[i] - 1 == numbers[i - 1];
    const bool is_followed = i + 1 < numbers.size() && numbers[i + 1] - 1 == numbers[i];
    if (!follows) absl::StrAppend(&name, i > 0 ? "," : "", numbers[i]);
    if (follows && !is_followed) absl::StrAppend(&name, "-", numbers[i]);
  }
  // Each module below carries the name in its path.
  constexpr size_t kMaxLength = 16;
  if (name.size() > kMaxLength)
    name = absl::StrCat(numbers[0], ",", numbers[1], "..", numbers.back());
  return absl::StrCat("[", name, "]");
}

// Equal for modules that run the same forward ops in the same submodules.
std::vector<size_t> Likenesses(const Graph& graph, const ModuleTree& tree) {
  std::vector<size_t> likenesses(tree.modules.size(), 0);
  for (size_t i = 0; i < graph.ops.size(); ++i) {
    size_t& likeness = likenesses[tree.of_op[i]];
    if (graph.ops[i].phase == Phase::kForward) likeness = absl::HashOf(likeness, graph.ops[i].name);
  }
  for (size_t i = tree.modules.size(); i-- > 1;) {
    size_t& likeness = likenesses[tree.modules[i].parent];
    likeness = absl::HashOf(likeness, tree.modules[i].name, likenesses[i]);
  }
  return likenesses;
}

}  // namespace

ModuleTotals& ModuleTotals::operator+=(const ModuleTotals& other) {
  ops += other.ops;
  forward_seconds += other.forward_seconds;
  backward_seconds += other.backward_seconds;
  parameter_bytes += other.parameter_bytes;
  saved_bytes += other.saved_bytes;
  peak_bytes += other.peak_bytes;
  held_bytes += other.held_bytes;
  return *this;
}

std::string ModuleLabel(const std::string& path) { return path.empty() ? "(top level)" : path; }

ModuleTree RollUp(const Graph& graph) {
  TreeBuilder builder;
  std::vector<size_t> of_op;
  of_op.reserve(graph.ops.size());
  for (const Op& op : graph.ops) {
    of_op.push_back(builder.Find(op.forward_op ? graph[op.forward_op].module : op.module));
    if (op.phase == Phase::kOptimizer) continue;
    ModuleTotals& own = builder[of_op.back()].own;
    ++own.ops;
    (op.phase == Phase::kBackward ? own.backward_seconds : own.forward_seconds) +=
        op.device_seconds;
  }

  const OpId peak_op = PeakOp(graph);
  std::vector<size_t> of_value;
  for (const Value& value : graph.values) {
    size_t module = value.producer ? of_op[static_cast<size_t>(value.producer.index)] : 0;
    if (!value.name.empty()) module = builder.Find(OwnerOf(value.name));
    builder[module].own += TotalsOf(graph, value, peak_op);
    of_value.push_back(module);
  }
  return std::move(builder).Finish(std::move(of_op), std::move(of_value));
}

ModuleTree RollUpFolded(const Graph& graph) {
  ModuleTree tree = RollUp(graph);
  const std::vector<size_t> likenesses = Likenesses(graph, tree);
  using Family = std::pair<size_t, size_t>;  // A parent and a likeness.
  absl::flat_hash_map<Family, std::vector<int>> numbers;
  for (size_t i = 1; i < tree.modules.size(); ++i) {
    if (const std::optional<int> number = NumberOf(tree.modules[i])) {
      numbers[{tree.modules[i].parent, likenesses[i]}].push_back(*number);
    }
  }
  absl::flat_hash_map<Family, std::string> names;
  for (auto& [family, members] : numbers) {
    if (members.size() > 1) names[family] = RangeName(std::move(members));
  }

  TreeBuilder builder;
  std::vector<size_t> folded(tree.modules.size(), 0);
  for (size_t i = 0; i < tree.modules.size(); ++i) {
    const Module& module = tree.modules[i];
    if (i > 0) {
      const auto name = NumberOf(module) ? names.find({module.parent, likenesses[i]}) : names.end();
      folded[i] =
          builder.Child(folded[module.parent], name == names.end() ? module.name : name->second);
      builder[folded[i]].folded = name != names.end();
    }
    builder[folded[i]].own += module.own;
  }
  for (size_t& module : tree.of_op) module = folded[module];
  for (size_t& module : tree.of_value) module = folded[module];
  return std::move(builder).Finish(std::move(tree.of_op), std::move(tree.of_value));
}

}  // namespace lowtide::core
