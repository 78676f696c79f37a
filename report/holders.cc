#include "report/holders.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "graph/names.h"
#include "report/memory.h"

namespace lowtide::core {
namespace {

// Whether each module gives way to its children.
std::vector<bool> SplitModules(const std::vector<Module>& modules) {
  std::vector<bool> is_block(modules.size());
  std::vector<bool> has_blocks(modules.size());
  for (size_t i = modules.size(); i-- > 1;) {
    const size_t parent = modules[i].parent;
    is_block[parent] = modules[parent].folded;
    has_blocks[parent] = has_blocks[parent] || has_blocks[i] || is_block[i];
  }
  const int64_t most_bytes = modules[0].total.peak_bytes / 5 * 2;
  std::vector<bool> split(modules.size(), true);
  for (size_t i = 1; i < modules.size(); ++i) {
    const size_t parent = modules[i].parent;
    split[i] = split[parent] && modules[i].total.peak_bytes > most_bytes &&
               (!is_block[parent] || is_block[i] || has_blocks[i]);
  }
  return split;
}

}  // namespace

std::vector<TensorGroup> PeakTensors(const Graph& graph, const ModuleTree& tree) {
  const OpId peak_op = PeakOp(graph);
  std::vector<TensorGroup> groups;
  absl::flat_hash_map<std::tuple<std::string, std::string, size_t>, size_t> places;
  for (size_t i = 0; i < graph.values.size(); ++i) {
    const Value& value = graph.values[i];
    if (const Span span = PlainSpan(graph, value); peak_op < span.begin || peak_op >= span.end) {
      continue;
    }
    const bool passing =
        value.producer && (value.kind == Kind::kActivation || value.kind == Kind::kTemporary);
    TensorGroup group{.type = TypeText({value.dtype, value.shape}),
                      .origin = passing ? graph[value.producer].name : Name(value.kind),
                      .module = tree.of_value[i],
                      .source = passing ? graph[value.producer].source : ""};
    const auto [place, is_new] =
        places.try_emplace({group.type, group.origin, group.module}, groups.size());
    if (is_new) groups.push_back(std::move(group));
    ++groups[place->second].count;
    groups[place->second].bytes += value.bytes;
  }
  std::ranges::stable_sort(groups, std::greater(), &TensorGroup::bytes);
  return groups;
}

std::vector<Holder> PeakHolders(const ModuleTree& tree, std::span<const TensorGroup> tensors) {
  const std::vector<bool> split = SplitModules(tree.modules);
  std::vector<Holder> holders;
  for (size_t i = 1; i < tree.modules.size(); ++i) {
    const Module& module = tree.modules[i];
    const int64_t bytes = (split[i] ? module.own : module.total).peak_bytes;
    if (split[module.parent] && bytes > 0) holders.push_back({module.path, bytes});
  }
  for (const TensorGroup& group : tensors) {
    if (group.module == 0) holders.push_back({group.origin + " " + group.type, group.bytes});
  }
  std::ranges::stable_sort(holders, std::greater(), &Holder::bytes);
  return holders;
}

}  // namespace lowtide::core
