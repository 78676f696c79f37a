// A sparse tensor of any layout as the dense tensors that it is made of.

#ifndef LOWTIDE_MODELS_SPARSE_H_
#define LOWTIDE_MODELS_SPARSE_H_

#include <ATen/core/Tensor.h>

#include <vector>

namespace lowtide::core {

// Its indices and values; or its compressed indices, plain indices and values.
std::vector<at::Tensor> SparseParts(const at::Tensor& tensor);

// Throws unless the parts fit the layout and the sizes: kernels follow indices without a check.
// `coalesced` is for the COO layout.
at::Tensor MakeSparse(at::Layout layout, const std::vector<at::Tensor>& parts,
                      at::IntArrayRef sizes, bool coalesced);

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_SPARSE_H_
