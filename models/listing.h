// A model's inlined TorchScript IR as plain data.

#ifndef LOWTIDE_MODELS_LISTING_H_
#define LOWTIDE_MODELS_LISTING_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lowtide::core {

// Constants and attributes are not nodes: they are written where they are used.
struct ListedNode {
  std::string kind;  // "aten::relu". A block is "then", "else" or "body".
  std::string text;  // "%y = aten::relu(%x)"
  int depth = 0;     // One more for a block than for its node, and for what is in the block.
  std::string module;
  std::string source;
  // The last node that needs its outputs; one past the last node if the method returns one.
  std::optional<int64_t> last_use;

  // The rest is measured. Time adds up over the runs of a loop, and memory is the highest.
  int64_t runs = 0;
  bool gives_tensors = false;
  std::string shapes;  // "8x512:int64"
  double seconds = 0;
  int64_t output_bytes = 0;  // Newly allocated, so 0 for a view.
  int64_t peak_bytes = 0;
  int64_t active_bytes = 0;  // After the values whose last use it is have been freed.
};

struct Listing {
  std::vector<ListedNode> nodes;
  std::string returned;  // "%y"
};

}  // namespace lowtide::core

#endif  // LOWTIDE_MODELS_LISTING_H_
