#include "planner/link.h"

#include <algorithm>
#include <iterator>

namespace lowtide::core {
namespace {

// Stretches that touch may differ by this much in rounding.
constexpr double kTouchSeconds = 1e-10;

}  // namespace

double LinkCalendar::FirstFit(double time, double seconds) const {
  auto next = std::ranges::upper_bound(booked_, time, {}, &Stretch::end);
  for (; next != booked_.end() && next->begin + kTouchSeconds < time + seconds; ++next) {
    time = next->end;
  }
  return time;
}

double LinkCalendar::LastFit(double time, double seconds) const {
  auto last =
      std::make_reverse_iterator(std::ranges::lower_bound(booked_, time, {}, &Stretch::begin));
  for (; last != booked_.rend() && last->end - kTouchSeconds > time - seconds; ++last) {
    time = last->begin;
  }
  return time - seconds;
}

void LinkCalendar::Book(double start, double seconds) {
  Stretch merged{start, start + seconds};
  const auto first = std::ranges::lower_bound(booked_, start - kTouchSeconds, {}, &Stretch::end);
  auto last = first;
  for (; last != booked_.end() && last->begin <= merged.end + kTouchSeconds; ++last) {
    merged = {std::min(merged.begin, last->begin), std::max(merged.end, last->end)};
  }
  booked_.insert(booked_.erase(first, last), merged);
}

}  // namespace lowtide::core
