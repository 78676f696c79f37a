// The moves that a search can make on a layout.

#ifndef LOWTIDE_PLANNER_EDITOR_H_
#define LOWTIDE_PLANNER_EDITOR_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "planner/layout.h"
#include "planner/link.h"
#include "planner/step.h"

namespace lowtide::core {

// What a plan may do.
struct Means {
  bool recompute = true;
  int64_t host_limit_bytes = 0;  // With 0 it cannot swap.
};

enum class Tactic : uint8_t {
  kKeep,
  kRecompute,  // Sources that are away come back early for it, and stay.
  kReplay,     // Sources that are away are recomputed once more for it, and dropped again.
  kHiddenSwap,
  kSwap,  // Priced as if compute waited for both copies.
};
inline constexpr std::array kTactics = {Tactic::kKeep, Tactic::kRecompute, Tactic::kReplay,
                                        Tactic::kHiddenSwap, Tactic::kSwap};

// Treats one gap of one value in another way.
struct Move {
  ValueId value;
  Slot slot = 0;  // In the gap.
  Tactic tactic = Tactic::kKeep;
};

class Editor {
 public:
  Editor(const Step& step, Means means);

  Layout& layout() { return layout_; }
  const Step& step() const { return layout_.step(); }
  // The values that may ever be evicted.
  std::span<const ValueId> evictable() const { return evictable_; }
  bool Allows(ValueId value, Tactic tactic) const;
  Tactic TacticAt(ValueId value, Slot slot) const;
  bool valid() const {
    return !layout_.faulty() && layout_.host_bytes() <= means_.host_limit_bytes;
  }

  // A move goes in stages, each a layout worth looking at. To recompute, it first holds the sources
  // that plain PyTorch would have freed, then recomputes them too, one by one. To keep, it first
  // keeps the value, then its producer's other outputs. `more` is called after each stage, and says
  // whether to go on. Returns false, with nothing changed, if the move cannot be made.
  bool Make(const Move& move, absl::FunctionRef<bool()> more);
  // Makes that many stages, and books the link for a hidden swap.
  void Commit(const Move& move, int stages);
  // Replaces the eviction in the gap at `slot`, if there is such a gap.
  void Put(ValueId value, Slot slot, std::optional<Eviction> eviction);

  // The earliest copy out and the latest copy in that the link has time for.
  Booking FindBooking(ValueId value, Range gap) const;
  // Frees the link of bookings that are no longer in effect.
  void Rebook();
  // Replaces all evictions. Any that lead to a fault are left out.
  void Load(const Choices& choices);

  // Like Layout::work, with what the search spends besides.
  int64_t work() const { return layout_.work() + work_; }
  void Charge(int64_t work) { work_ += work; }

 private:
  void Recompute(const Move& move, Range gap, absl::FunctionRef<bool()> more);
  bool Replay(ValueId value, Range gap);
  bool ReplaySource(ValueId source, OpId at);
  void Append(ValueId value, const Eviction& eviction);
  void Keep(const Move& move, absl::FunctionRef<bool()> more);
  void Book(ValueId value, const Booking& booking);

  Layout layout_;
  Means means_;
  std::vector<ValueId> evictable_;
  std::vector<ValueId> ever_booked_;
  LinkCalendar out_;
  LinkCalendar in_;
  int64_t work_ = 0;
};

}  // namespace lowtide::core

#endif  // LOWTIDE_PLANNER_EDITOR_H_
