// Advice for a terminal.

#ifndef LOWTIDE_REPORT_ADVICE_TEXT_H_
#define LOWTIDE_REPORT_ADVICE_TEXT_H_

#include <string>
#include <vector>

#include "predict/advice/advice.h"

namespace lowtide::core {

// What to do, and then why: a sentence or two each. Names in it are not yet printable.
std::vector<std::string> Recommendation(const Advice& advice);

// The tables, and the recommendation last. `also_at` are batch sizes that get a row for sure.
std::string AdviceText(const Advice& advice, const std::vector<int64_t>& also_at = {});

}  // namespace lowtide::core

#endif  // LOWTIDE_REPORT_ADVICE_TEXT_H_
