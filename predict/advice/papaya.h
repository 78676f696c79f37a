// The figures of Papaya (Liu et al.), a model of straight lines for when saving memory pays.
//
// With M usable bytes, the point is (M - beta0) / delta0, and a method's score is (alpha0 - alpha1)
// / (gamma1 - gamma0). A plan has other slopes at each size: its lines start from beta0 and delta0,
// and go through its fastest batch that needs evictions. The others go through their largest batch
// and about half of it.

#ifndef LOWTIDE_PREDICT_ADVICE_PAPAYA_H_
#define LOWTIDE_PREDICT_ADVICE_PAPAYA_H_

#include "predict/advice/advice.h"

namespace lowtide::core {

// Fills in the point, and each method's lines and score, from the methods' estimates.
void AddPapayaFigures(Advice& advice);

}  // namespace lowtide::core

#endif  // LOWTIDE_PREDICT_ADVICE_PAPAYA_H_
