#include "planner/layout.h"

#include <algorithm>

namespace lowtide::core {
namespace {

std::vector<int64_t> UnplannedLevels(const Step& step) {
  std::vector<int64_t> levels;
  levels.reserve(step.slots());
  for (const StepOp& op : step.ops) {
    levels.push_back(op.start_bytes);
    levels.push_back(op.peak_bytes);
  }
  return levels;
}

template <typename List, typename T>
void SetMember(List& sorted, T item, bool member) {
  const auto place = std::ranges::lower_bound(sorted, item);
  if (member) {
    sorted.insert(place, item);
  } else {
    sorted.erase(place);
  }
}

}  // namespace

Layout::Layout(const Step& step)
    : step_(step),
      values_(step.values.size()),
      ops_(step.ops.size()),
      device_(UnplannedLevels(step)),
      host_(std::vector<int64_t>(step.slots())) {}

void Layout::Set(ValueId value, Evictions evictions) {
  if (evictions == values_[value].evictions) return;
  journal_.emplace_back(value, std::exchange(values_[value].evictions, std::move(evictions)));
  Touch(value);
}

void Layout::RollBack(size_t checkpoint) {
  for (; journal_.size() > checkpoint; journal_.pop_back()) {
    auto& [value, evictions] = journal_.back();
    values_[value].evictions = std::move(evictions);
    Touch(value);
  }
  Settle();
}

void Layout::Settle() {
  while (!queue_.empty()) {
    std::ranges::pop_heap(queue_);
    const OpId op = queue_.back();
    queue_.pop_back();
    ops_[op].queued = false;
    UpdateOp(op);
  }
  for (const OpId at : stale_) {
    OpState& state = ops_[at];
    const Burst old = std::exchange(state.burst, Walk(at, nullptr));
    device_.Add({ActionSlot(at), OpSlot(at)}, state.burst.bytes - old.bytes);
    seconds_ += state.burst.seconds - old.seconds;
    state.stale = false;
    work_ += std::ssize(state.reruns_here) / 4;
  }
  stale_.clear();
}

Choices Layout::choices() const {
  Choices choices;
  for (ValueId id(0); id < values_.end_id(); ++id.index) {
    if (!absences(id).empty()) choices.emplace_back(id, evictions(id));
  }
  return choices;
}

const Absence* Layout::AbsenceAt(ValueId value, Slot slot) const {
  for (const Absence& absence : absences(value)) {
    if (absence.gap.contains(slot)) return &absence;
  }
  return nullptr;
}

const Absence* Layout::RecomputedAt(ValueId value, OpId op) const {
  for (const Absence& absence : absences(value)) {
    if (absence.back == op && absence.method == Method::kRecompute) return &absence;
  }
  return nullptr;
}

bool Layout::AwaitsRerun(ValueId value, OpId op) const {
  const Absence* absence = AbsenceAt(value, ActionSlot(op));
  return absence != nullptr && absence->method == Method::kRecompute && absence->back > op;
}

Range Layout::GapAt(ValueId value, Slot slot) const {
  const StepValue& facts = step_.values[value];
  const auto& reads = values_[value].reads;
  const auto busy = std::ranges::upper_bound(facts.busy, slot, {}, &Range::begin);
  if (busy == facts.busy.begin()) return {};
  const auto read =
      std::ranges::upper_bound(reads, slot, {}, [](Read r) { return ActionSlot(r.at); });
  Range gap{(busy - 1)->end, ActionSlot(facts.freed)};
  if (read != reads.begin()) gap.begin = std::max(gap.begin, OpSlot((read - 1)->at));
  if (read != reads.end()) gap.end = ActionSlot(read->at);
  if (busy != facts.busy.end()) gap.end = std::min(gap.end, busy->begin);
  return gap.contains(slot) ? gap : Range{};
}

absl::InlinedVector<Range, 2> Layout::Gaps(ValueId value) const {
  absl::InlinedVector<Range, 2> gaps;
  const auto add_from = [&](Slot begin) {
    const Range gap = GapAt(value, begin);
    if (!gap.empty() && gap.begin == begin && (gaps.empty() || gaps.back() != gap)) {
      gaps.push_back(gap);
    }
  };
  for (const Range busy : step_.values[value].busy) add_from(busy.end);
  for (const Read read : values_[value].reads) add_from(OpSlot(read.at));
  return gaps;
}

OpId Layout::NeededAt(ValueId value, Range gap) const {
  return gap.end < LifeEnd(value) ? OpAt(gap.end) : OpId();
}

Slot Layout::LifeEnd(ValueId value) const {
  const auto& reads = values_[value].reads;
  return std::max(ActionSlot(step_.values[value].freed),
                  reads.empty() ? 0 : OpSlot(reads.back().at));
}

void Layout::Touch(ValueId value) {
  const OpId producer = step_.values[value].producer;
  if (!producer) {
    UpdateValue(value, {}, /*rerun_once=*/false);
  } else if (!std::exchange(ops_[producer].queued, true)) {
    queue_.push_back(producer);
    std::ranges::push_heap(queue_);
  }
}

void Layout::MarkStale(OpId op) {
  if (op && !std::exchange(ops_[op].stale, true)) stale_.push_back(op);
}

Absences Layout::FindAbsences(ValueId value, size_t output, Requests& requests) const {
  Absences found;
  for (const Eviction& eviction : values_[value].evictions) {
    const Range gap = GapAt(value, eviction.slot);
    if (gap.empty() || std::ranges::find(found, gap, &Absence::gap) != found.end()) continue;
    Absence absence{
        .gap = gap, .away = gap, .back = NeededAt(value, gap), .method = eviction.method};
    if (absence.back) absence.away.end = OpSlot(absence.back);
    if (const Range booked = eviction.booking.away; !booked.empty()) {
      absence.hidden = true;
      absence.away = {std::max(gap.begin, booked.begin), std::min(gap.end, booked.end)};
      if (absence.back) {
        const double latest =
            step_.ops[absence.back].start_seconds - step_.values[value].in_seconds;
        absence.away.end = std::min(absence.away.end, step_.SlotBefore(latest));
      }
      if (absence.away.empty()) continue;
    } else if (absence.back && eviction.method == Method::kRecompute) {
      const OpId early(std::max(absence.back.index - eviction.lead, OpAt(gap.begin).index + 1));
      const OpId at = std::min(early, absence.back);
      requests.push_back({at, output, found.size(), eviction.alone});
    }
    found.push_back(absence);
  }
  return found;
}

void Layout::UpdateOp(OpId op) {
  ++work_;
  const ValueList& outputs = step_.ops[op].outputs;
  absl::InlinedVector<Absences, 4> found;
  Requests requests;
  for (size_t i = 0; i < outputs.size(); ++i)
    found.push_back(FindAbsences(outputs[i], i, requests));

  for (const Absences& absences : found) work_ += std::ssize(absences) * std::ssize(absences) / 8;

  // One rerun serves every output that is away at the time.
  std::ranges::sort(requests);
  OpList reruns;
  for (const Request& request : requests) {
    Absence& absence = found[request.output][request.absence];
    const bool shared =
        !reruns.empty() && (reruns.back() == request.at ||
                            (!request.alone && OpAt(absence.gap.begin) < reruns.back()));
    if (!shared) reruns.push_back(request.at);
    absence.back = reruns.back();
    absence.away.end = OpSlot(absence.back);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    UpdateValue(outputs[i], std::move(found[i]), reruns.size() == 1);
  }
  if (outputs.size() > 1) {
    for (const OpId at : reruns) MarkStale(at);
  }

  OpList& old = ops_[op].rerun_at;
  if (reruns == old) return;
  for (const OpId at : old) {
    if (!std::ranges::binary_search(reruns, at)) SetRerun(op, at, false);
  }
  for (const OpId at : reruns) {
    if (!std::ranges::binary_search(old, at)) SetRerun(op, at, true);
  }
  old = std::move(reruns);
  for (const ValueId input : step_.ops[op].inputs) Touch(input);
}

void Layout::SetRerun(OpId op, OpId at, bool wanted) {
  ++work_;
  SetMember(ops_[at].reruns_here, op, wanted);
  MarkStale(at);
  for (const ValueId input : step_.ops[op].inputs) {
    SetMember(values_[input].reads, Read{at, op}, wanted);
  }
}

void Layout::UpdateValue(ValueId value, Absences absences, bool rerun_once) {
  const StepValue& facts = step_.values[value];
  ValueState& state = values_[value];
  Footprint next;
  next.absences = std::move(absences);
  if (!state.reads.empty()) {
    const OpId last = next.last_read = state.reads.back().at;
    const bool once = state.reads.front().at == last;
    next.fleeting = !facts.saved && once && rerun_once && !next.absences.empty() &&
                    next.absences[0].method == Method::kRecompute && next.absences[0].back == last;
    next.held = facts.producer && !next.fleeting && (!facts.saved || !once || last >= facts.freed);
    const bool overwritten = facts.overwriter && facts.overwriter < last;
    next.faulty = facts.producer ? next.held && !facts.stable : overwritten;
    if (last >= facts.freed && !next.fleeting) {
      next.overtime = {overwritten ? OpSlot(facts.overwriter) : ActionSlot(facts.freed),
                       OpSlot(last)};
    }
  }
  next.seconds = Price(value, next);
  if (next == state.footprint) return;
  if (facts.producer || !next.overtime.empty() || !state.footprint.overtime.empty()) ++work_;
  Count(value, -1);
  state.footprint = std::move(next);
  Count(value, 1);
}

// All but the reruns, and the actions between them, which Walk counts.
double Layout::Price(ValueId value, const Footprint& footprint) const {
  if (footprint.fleeting) return 0;
  const StepValue& facts = step_.values[value];
  double host = footprint.held ? step_.action_seconds : 0;
  double device = 0;
  if (facts.overwriter && !footprint.overtime.empty()) device += step_.CloneSeconds(facts.bytes);
  for (const Absence& absence : footprint.absences) {
    host += step_.action_seconds;
    if (absence.method != Method::kSwap) continue;
    host += (absence.back ? 2 : 1) * (step_.action_seconds + step_.launch_seconds);
    const double copies = facts.out_seconds + (absence.back ? facts.in_seconds : 0);
    device += absence.hidden ? copies * step_.copy_interference : copies;
  }
  return host * step_.host_weight + device * step_.device_weight;
}

void Layout::Count(ValueId value, int sign) {
  const Footprint& footprint = values_[value].footprint;
  const int64_t bytes = sign * step_.values[value].bytes;
  seconds_ += sign * footprint.seconds;
  if (footprint.faulty) faults_ += sign;
  device_.Add(footprint.overtime, bytes);
  if (step_.values[value].producer) MarkStale(footprint.last_read);
  for (const Absence& absence : footprint.absences) {
    if (!footprint.fleeting) device_.Add(absence.away, -bytes);
    if (absence.method == Method::kSwap) {
      host_.Add({absence.gap.begin, absence.gap.end + (absence.back ? 1 : 0)}, bytes);
    }
    MarkStale(absence.back);
    if (absence.gap.begin % 2 == 1) MarkStale(OpAt(absence.gap.begin));
  }
}

// Brings back the swapped inputs that this rerun is the first to read. Returns their bytes.
int64_t Layout::Fetch(Read read, std::vector<Action>* actions) const {
  int64_t bytes = 0;
  for (const ValueId input : step_.ops[read.reader].inputs) {
    const Absence* absence = AbsenceAt(input, ActionSlot(read.at) - 1);
    if (absence == nullptr || absence->method != Method::kSwap || absence->hidden ||
        *std::ranges::lower_bound(values_[input].reads, Read{read.at, OpId()}) != read) {
      continue;
    }
    bytes += step_.values[input].bytes;
    if (actions != nullptr) actions->push_back({read.at, Verb::kPrefetch, input});
  }
  return bytes;
}

// Releases or drops an input that this rerun is the last to read. Returns the bytes freed.
int64_t Layout::LetGo(Read read, ValueId input, std::vector<Action>* actions) const {
  const StepValue& facts = step_.values[input];
  const auto& [evictions, reads, footprint] = values_[input];
  bool gone = false;
  if (reads.back() == read && (footprint.held || footprint.fleeting)) {
    if (actions != nullptr) actions->push_back({read.at, Verb::kRelease, input});
    gone = read.at >= facts.freed;
  }
  const Absence* absence = AbsenceAt(input, OpSlot(read.at));
  if (absence != nullptr && absence->method == Method::kRecompute) {
    const auto next = std::ranges::upper_bound(reads, read);
    gone = next == reads.end() || next->at != read.at;
    if (gone && actions != nullptr) actions->push_back({read.at, Verb::kDrop, input});
  }
  return gone ? facts.bytes : 0;
}

Layout::Burst Layout::Walk(OpId at, std::vector<Action>* actions) const {
  Burst burst;
  int64_t bytes = 0;
  for (const OpId reader : ops_[at].reruns_here) {
    const StepOp& op = step_.ops[reader];
    const Read read{at, reader};
    bytes += Fetch(read, actions);

    ValueId reused;
    int64_t made_bytes = 0;
    int64_t cloned_bytes = op.overwritten_bytes;
    int steps = 0;
    ValueList untimely;
    for (const ValueId output : op.outputs) {
      const StepValue& facts = step_.values[output];
      if (const ValueId old = facts.overwrites; old && !reused && step_.values[old].producer &&
                                                !values_[old].reads.empty() &&
                                                values_[old].reads.back() == read) {
        reused = old;
        cloned_bytes -= facts.bytes;
      }
      if (RecomputedAt(output, at) != nullptr) {
        made_bytes += facts.bytes;
      } else if (AwaitsRerun(output, at)) {
        untimely.push_back(output);
        ++steps;
      } else {
        continue;
      }
      ++steps;
      if (actions != nullptr) actions->push_back({at, Verb::kRecompute, output});
    }
    burst.bytes = std::max(burst.bytes, bytes + op.rerun_bytes + cloned_bytes);
    bytes += made_bytes;

    // The op works in place only if the version that it overwrites is released first.
    if (reused) bytes -= LetGo(read, reused, actions);
    for (const ValueId input : op.inputs) {
      if (input != reused) bytes -= LetGo(read, input, actions);
      if ((held(input) || fleeting(input)) && values_[input].reads.back() == read) ++steps;
    }
    // A rerun brings back every output that awaits one, wanted or not.
    for (const ValueId output : untimely) {
      if (actions != nullptr) actions->push_back({at, Verb::kDrop, output});
    }
    burst.seconds += op.rerun_price + step_.CloneSeconds(cloned_bytes) * step_.device_weight +
                     steps * step_.action_seconds * step_.host_weight;
  }
  return burst;
}

}  // namespace lowtide::core
