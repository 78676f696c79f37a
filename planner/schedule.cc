#include "planner/schedule.h"

#include <algorithm>
#include <deque>
#include <tuple>

namespace lowtide::core {
namespace {

// A copy is surely done once it would be on a link this many times slower. Memory that it took up
// for longer would only be missed by copies the other way.
constexpr double kSurelyDone = 2;

struct Swap {
  ValueId value;
  Absence absence;
  Range away;  // Empty if it turns out not to be needed.
};

// A copy out, or a copy in with time running backwards. Either takes up memory from the edge of
// its gap for as long as it is allowed to.
struct Transfer {
  Range* away = nullptr;
  int64_t bytes = 0;
  double seconds = 0;
  double done = 0;
};

// Moves the beginning of each `away` as late as `room` allows, and takes that out of `room`. The
// link works in order, so the oldest copy gives way first.
void Linger(std::vector<Transfer> transfers, const std::vector<double>& times,
            std::vector<int64_t>& room) {
  std::ranges::stable_sort(transfers, {}, [](const Transfer& transfer) {
    return std::pair(transfer.away->begin, -transfer.away->end);
  });
  std::deque<Transfer> pending;
  int64_t bytes = 0;
  double link = times.front();
  auto next = transfers.begin();
  std::vector<int64_t> ending(room.size() + 1);
  for (Slot slot = 0; slot < std::ssize(room); ++slot) {
    bytes -= ending[slot];
    for (; next != transfers.end() && next->away->begin == slot; ++next) {
      link = next->done = std::max(link, times[slot]) + kSurelyDone * next->seconds;
      bytes += next->bytes;
      ending[next->away->end] += next->bytes;
      next->away->begin = next->away->end;
      pending.push_back(*next);
    }
    for (; !pending.empty(); pending.pop_front()) {
      const Transfer& oldest = pending.front();
      if (oldest.away->end <= slot) continue;
      if (bytes <= room[slot] && oldest.done > times[slot]) break;
      oldest.away->begin = slot;
      bytes -= oldest.bytes;
      ending[oldest.away->end] -= oldest.bytes;
    }
    room[slot] -= bytes;
  }
}

// The room at each slot if copies took no time.
std::vector<int64_t> RoomWithInstantCopies(const Layout& layout, int64_t limit_bytes,
                                           std::vector<Swap>& swaps) {
  std::vector<int64_t> room = layout.device().Levels();
  std::vector<int64_t> change(room.size() + 1);
  for (Swap& swap : swaps) {
    if (!swap.absence.hidden) continue;
    const int64_t bytes = layout.step().values[swap.value].bytes;
    change[swap.away.begin] -= bytes;
    change[swap.away.end] += bytes;
    swap.away = swap.absence.gap;
    change[swap.away.begin] += bytes;
    change[swap.away.end] -= bytes;
  }
  limit_bytes = std::max(limit_bytes, layout.device().peak());
  for (size_t slot = 0; slot < room.size(); ++slot) {
    limit_bytes += change[slot];
    room[slot] = limit_bytes - room[slot];
  }
  return room;
}

void TimeCopies(const Layout& layout, int64_t limit_bytes, std::vector<Swap>& swaps) {
  const Step& step = layout.step();
  std::vector<int64_t> room = RoomWithInstantCopies(layout, limit_bytes, swaps);
  std::vector<double> times(room.size() + 1, step.seconds);
  for (Slot slot = 0; slot < step.slots(); ++slot) times[slot] = step.ops[OpAt(slot)].start_seconds;

  const auto transfers = [&](bool out) {
    std::vector<Transfer> list;
    for (Swap& swap : swaps) {
      const StepValue& value = step.values[swap.value];
      if (swap.away.empty() || (!out && !swap.absence.back)) continue;
      list.push_back({&swap.away, value.bytes, out ? value.out_seconds : value.in_seconds});
    }
    return list;
  };
  const auto mirror = [&] {
    for (Swap& swap : swaps) {
      swap.away = {step.slots() - swap.away.end, step.slots() - swap.away.begin};
    }
  };
  Linger(transfers(/*out=*/true), times, room);
  mirror();
  std::ranges::reverse(room);
  std::ranges::reverse(times);
  for (double& time : times) time = -time;
  Linger(transfers(/*out=*/false), times, room);
  mirror();
}

// An action before (in an action slot) or after (in an op slot) the reruns of its op.
struct Entry {
  Slot slot = 0;
  Verb verb = Verb::kDrop;  // The verbs are declared in the order that they must come in.
  Slot turn = 0;            // Among copies.
  ValueId value;

  auto operator<=>(const Entry&) const = default;
};

void AddSwap(const Swap& swap, std::vector<Entry>& entries) {
  if (swap.away.empty()) return;
  const Range gap = swap.absence.gap;
  entries.push_back({gap.begin, Verb::kOffload, -gap.end, swap.value});
  entries.push_back({swap.away.begin, Verb::kDrop, gap.begin, swap.value});
  // Past the end of its gap, it is fetched between reruns.
  if (swap.absence.back && swap.away.end <= gap.end) {
    entries.push_back({swap.away.end, Verb::kPrefetch, gap.end, swap.value});
  }
}

}  // namespace

std::vector<Action> Schedule(const Layout& layout, int64_t limit_bytes) {
  const Step& step = layout.step();
  std::vector<Entry> entries;
  std::vector<Swap> swaps;
  for (ValueId id(0); id < step.values.end_id(); ++id.index) {
    if (layout.held(id))
      entries.push_back({OpSlot(step.values[id].producer) + 1, Verb::kHold, 0, id});
    for (const Absence& absence : layout.absences(id)) {
      if (absence.method == Method::kSwap) {
        swaps.push_back({id, absence, absence.away});
      } else if (!layout.fleeting(id) && absence.gap.begin % 2 == 0) {
        entries.push_back({absence.gap.begin, Verb::kDrop, 0, id});
      }
    }
  }
  if (step.asynchronous && !swaps.empty()) TimeCopies(layout, limit_bytes, swaps);
  for (const Swap& swap : swaps) AddSwap(swap, entries);
  std::ranges::sort(entries);

  std::vector<Action> actions;
  std::vector<Action> reruns;
  IdVector<ValueId, Verb> last_verb(step.values.size(), Verb::kHold);
  const auto append = [&](const Action& action) {
    // The layout lists the latest prefetch for a rerun. It may have been made earlier, or the
    // whole swap left out.
    if (action.verb == Verb::kPrefetch && last_verb[action.value] != Verb::kDrop) return;
    if (action.verb != Verb::kRelease) last_verb[action.value] = action.verb;
    actions.push_back(action);
  };
  auto entry = entries.begin();
  for (Slot slot = 0; slot < step.slots(); ++slot) {
    for (; entry != entries.end() && entry->slot == slot; ++entry) {
      append({OpAt(slot), entry->verb, entry->value});
    }
    if (slot % 2 == 1) continue;
    reruns.clear();
    layout.AppendReruns(OpAt(slot), reruns);
    for (const Action& action : reruns) append(action);
  }
  return actions;
}

}  // namespace lowtide::core
