#include "predict/cost/roofline.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace lowtide::core::cost {
namespace {

// Starting points, which the network corrects.
constexpr double kReachedBandwidth = 0.88;
constexpr double kBytesPerCycle = 48;  // Of one multiprocessor.
constexpr double kStartSeconds = 2e-6;
constexpr double kCallSeconds = 25e-6;

constexpr double Cube(double x) { return x * x * x; }

// How much is wasted, as a logarithm, when `size` is padded to whole tiles.
double Padding(double size, double tile) { return std::log(std::ceil(size / tile) * tile / size); }

// A card with little power to spend does not hold its boost clock through matrix products.
double SustainedShare(const Card& card) {
  constexpr double kAmpleWatts = 250;
  return card.watts > 0 ? std::pow(std::min(card.watts / kAmpleWatts, 1.0), 0.25) : 1;
}

// Operands that do not fit the cache are read again for each block of the result, and a block's
// side goes by the root of the cache's size.
double RereadBytes(const Workload& work, const Card& card) {
  const double block_side = std::sqrt(card.cache_bytes / work.element_bytes) / 4;
  const double operands = work.depth * (work.rows + work.columns) * work.element_bytes;
  return work.flops * work.element_bytes / block_side * operands / (operands + card.cache_bytes);
}

class FeatureList {
 public:
  void Add(double value) { values_.push_back(static_cast<float>(std::clamp(value, -4.0, 4.0))); }
  void Flag(bool set) { Add(set ? 1 : 0); }
  void OneOf(int index, size_t count) {
    for (int i = 0; std::cmp_less(i, count); ++i) Flag(i == index);
  }
  // 0 at `usual`, and 1 at twenty times that.
  void Scale(double value, double usual) { Add(std::log(value / usual) / 3); }
  // Blanks what `add` adds unless it applies: zeros also cost the network no time.
  void If(bool applies, const auto& add) {
    const auto before = std::ssize(values_);
    add();
    if (!applies) std::fill(values_.begin() + before, values_.end(), 0);
  }

  std::vector<float> Take() { return std::move(values_); }

 private:
  std::vector<float> values_;
};

void AddTiles(const Workload& work, const Card& card, FeatureList& list) {
  for (const double tile : {32, 64, 128, 256}) {
    list.Add(2 * Padding(work.rows, tile));
    list.Add(2 * Padding(work.columns, tile));
  }
  list.Add(2 * Padding(work.depth, 8));
  list.Add(2 * Padding(work.depth, 32));
  // The last wave of tiles leaves some multiprocessors idle.
  for (const auto& [height, width] : {std::pair{64, 64}, {128, 64}, {128, 128}, {256, 128}}) {
    const double tiles =
        work.count * std::ceil(work.rows / height) * std::ceil(work.columns / width);
    list.Add(Padding(tiles, card.multiprocessors));
  }
}

}  // namespace

double RooflineSeconds(const Workload& work, const Card& card) {
  return std::max(work.flops / card.FlopsPerSecond(work.precision),
                  work.bytes / card.bytes_per_second);
}

double Overlap(double on_chip_seconds, double memory_seconds) {
  return std::cbrt(Cube(on_chip_seconds) + Cube(memory_seconds));
}

double Terms::Total() const { return fixed() + Overlap(on_chip(), memory()); }

std::array<double, Terms::kCount> Terms::Shares() const {
  const double kernel = Overlap(on_chip(), memory());
  const double chip_slope = std::pow(on_chip() / kernel, 2);
  const std::array<double, kCount> slopes = {chip_slope, chip_slope, std::pow(memory() / kernel, 2),
                                             1, 1};
  std::array<double, kCount> shares{};
  for (size_t i = 0; i < kCount; ++i) shares[i] = slopes[i] * seconds[i] / (fixed() + kernel);
  return shares;
}

Terms NominalTerms(const Workload& work, const Card& card, Timing timing) {
  return {{work.flops / (card.FlopsPerSecond(work.precision) * SustainedShare(card)),
           work.bytes / (card.multiprocessors * card.hertz * kBytesPerCycle),
           (work.bytes + RereadBytes(work, card)) / (card.bytes_per_second * kReachedBandwidth),
           kStartSeconds, timing == Timing::kCall ? kCallSeconds : 0}};
}

double Transfer(double seconds, const Terms& from, const Terms& to) {
  const double fixed = std::min(seconds, from.fixed());
  const double kernel = seconds - fixed;
  const double memory = std::min(kernel, from.memory());
  const double on_chip = std::cbrt(Cube(kernel) - Cube(memory));
  return fixed * to.fixed() / from.fixed() +
         Overlap(on_chip * to.on_chip() / from.on_chip(), memory * to.memory() / from.memory());
}

std::vector<float> Features(const Workload& work, const Card& card) {
  FeatureList list;
  list.OneOf(work.type, OpTypes().size());
  // An op that the model does not know passes for a pointwise one.
  list.OneOf(static_cast<int>(work.family() == Family::kOther ? Family::kPointwise : work.family()),
             kFamilies);
  list.Flag(work.element_bytes <= 2);
  list.Scale(work.rows, 512);
  list.Scale(work.columns, 512);
  list.Scale(work.count * work.rows * work.columns, 1 << 20);
  // Aligned rows allow wide loads.
  for (const double unit : {2, 4, 8}) list.Flag(std::fmod(work.columns, unit) == 0);

  list.If(work.flops > 0, [&] {
    list.Flag(work.precision != Precision::kFloat32 && card.Has(work.precision));
    list.Scale(work.count, 16);
    list.Scale(work.depth, 512);
    list.Scale(work.flops / work.bytes, 64);
    list.Scale(work.flops, 1e9);
    for (const double unit : {4, 8}) {
      list.Flag(std::fmod(work.rows, unit) == 0);
      list.Flag(std::fmod(work.depth, unit) == 0);
    }
    list.Flag(work.causal);
    AddTiles(work, card, list);
  });
  list.If(work.family() == Family::kConvolution, [&] {
    list.Scale(work.side, 28);
    list.Flag(work.kernel == 1);
    list.Flag(work.kernel == 3 && work.stride == 1);  // Winograd's case.
    list.Flag(work.stride > 1);
    list.Add(2 * Padding(work.side, 4));
    list.Add(2 * Padding(work.side, 16));
  });
  // A kernel gives a row to a warp or a block, sized by powers of two.
  list.If(work.family() == Family::kRowwise, [&] {
    list.Add(std::ceil(std::log2(work.columns)) - std::log2(work.columns));
    list.Flag(work.columns > 1024);
  });
  return list.Take();
}

}  // namespace lowtide::core::cost
