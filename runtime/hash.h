// A hash that is the same in every process and release, because plans store it.

#ifndef LOWTIDE_RUNTIME_HASH_H_
#define LOWTIDE_RUNTIME_HASH_H_

#include <cstdint>
#include <string_view>

namespace lowtide::core {

constexpr uint64_t Mix(uint64_t hash, uint64_t word) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  hash = (hash + word + 1) * kGoldenRatio;
  return hash ^ (hash >> 29);
}

constexpr uint64_t Mix(uint64_t hash, std::string_view text) {
  for (const char letter : text) hash = Mix(hash, static_cast<uint8_t>(letter));
  return hash;
}

}  // namespace lowtide::core

#endif  // LOWTIDE_RUNTIME_HASH_H_
