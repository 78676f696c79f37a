// lowtide buckets

#include "predict/buckets.h"

#include <iostream>
#include <memory>

#include "base/status.h"
#include "cli/command.h"
#include "graph/format.h"
#include "report/gradients.h"

namespace lowtide::core {
namespace {

struct BucketFlags {
  std::string profile;
  std::string latency;
  std::string bandwidth;
};

OrderedJson ToJson(const GradientOrder& order) {
  std::vector<OrderedJson> gradients;
  for (const Gradient& gradient : order.gradients) {
    OrderedJson& object = gradients.emplace_back();
    object["name"] = gradient.name;
    object["bytes"] = gradient.bytes;
    object["layer_seconds"] = gradient.layer_seconds;
    object["ready_seconds"] = gradient.ready_seconds;
  }
  OrderedJson json;
  json["backward_seconds"] = order.backward_seconds;
  json["gradients"] = gradients;
  return json;
}

void AddAdvice(const GradientOrder& order, const BucketAdvice& advice, OrderedJson& json) {
  const auto add = [&](const std::string& name, const Bucketing& bucketing) {
    std::vector<std::string> last_gradients;
    last_gradients.reserve(bucketing.ends.size());
    for (const size_t end : bucketing.ends) last_gradients.push_back(order.gradients[end - 1].name);
    OrderedJson object;
    object["exposed_seconds"] = bucketing.exposed_seconds;
    object["last_gradients"] = last_gradients;
    json[name] = object;
  };
  json["bucket_cap_mb"] = advice.best_cap_mb;
  add("per_layer", advice.per_layer);
  add("single", advice.single);
  add("ddp_default", advice.ddp_default);
  add("best_cap", advice.best_cap);
  add("optimal", advice.optimal);
}

absl::Status RunBuckets(const BucketFlags& flags, const Context& context) {
  if (flags.latency.empty() != flags.bandwidth.empty()) {
    return absl::InvalidArgumentError(
        "Give both parts of the cost, as in --latency 50us --bandwidth 10GB/s.");
  }
  std::optional<AllReduceCost> cost;
  if (!flags.latency.empty()) {
    LOWTIDE_ASSIGN_OR_RETURN(cost, ParseAllReduceCost(flags.latency, flags.bandwidth));
  }
  LOWTIDE_ASSIGN_OR_RETURN(const Profile profile, LoadProfile(flags.profile));
  LOWTIDE_ASSIGN_OR_RETURN(const GradientOrder order, OrderGradients(profile));
  std::optional<BucketAdvice> advice;
  if (cost) {
    LOWTIDE_ASSIGN_OR_RETURN(advice, AdviseBuckets(order, *cost));
  }

  if (context.json) {
    OrderedJson json = ToJson(order);
    if (advice) AddAdvice(order, *advice, json);
    PrintJson(json);
  } else if (advice) {
    std::cout << GradientOrderText(order, &*advice) << '\n'
              << BucketAdviceText(order, *cost, *advice);
  } else {
    std::cout << GradientOrderText(order)
              << "\nFor advice on merging them, give --latency and --bandwidth.\n";
  }
  return absl::OkStatus();
}

}  // namespace

Work DefineBuckets(CLI::App& app) {
  auto given = std::make_shared<BucketFlags>();
  app.add_option("PROFILE", given->profile, "A file from `lowtide profile -o`")->required();
  app.add_option("--latency", given->latency, "The start-up cost of one all-reduce, such as 50us");
  app.add_option("--bandwidth", given->bandwidth,
                 "Its message size over its time, for large messages, such as 10GB/s");
  return [given](const Context& context) { return RunBuckets(*given, context); };
}

}  // namespace lowtide::core
