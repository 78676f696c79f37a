#include "models/sparse.h"

#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>

namespace lowtide::core {

std::vector<at::Tensor> SparseParts(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.detach();
  if (plain.is_sparse()) return {plain._indices(), plain._values()};
  if (plain.layout() == at::kSparseCsr || plain.layout() == at::kSparseBsr) {
    return {plain.crow_indices(), plain.col_indices(), plain.values()};
  }
  return {plain.ccol_indices(), plain.row_indices(), plain.values()};
}

at::Tensor MakeSparse(at::Layout layout, const std::vector<at::Tensor>& parts,
                      at::IntArrayRef sizes, bool coalesced) {
  const at::Tensor& values = parts.at(layout == at::kSparse ? 1 : 2);
  const at::TensorOptions options = values.options().layout(layout);
  if (layout == at::kSparse) {
    at::_validate_sparse_coo_tensor_args(parts[0], values, sizes, coalesced);
    return at::_sparse_coo_tensor_unsafe(parts[0], values, sizes, options, coalesced);
  }
  at::_validate_sparse_compressed_tensor_args(parts[0], parts[1], values, sizes, layout);
  return at::_sparse_compressed_tensor_unsafe(parts[0], parts[1], values, sizes, options);
}

}  // namespace lowtide::core
