#include "tests/runtime/support.h"

#include <ATen/Parallel.h>
#include <gtest/gtest.h>
#include <malloc.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <utility>

#include "runtime/follower.h"
#include "runtime/memory/device.h"

namespace lowtide::core {
namespace {

constexpr int kJunk = 0x7f;

class LateLink final : public Link {
 public:
  void Follow(Way /*way*/, std::span<const c10::Stream> /*streams*/) override {}

  Ticket Copy(Way way, void* to, const void* from, int64_t bytes) override {
    std::memset(to, kJunk, bytes);
    Queue& queue = queues_[static_cast<size_t>(way)];
    if (!LateCopies::forgetful) queue.pending.push_back({to, from, bytes});
    return {way, queue.done + std::ssize(queue.pending)};
  }

  void Await(Ticket ticket, c10::Stream /*stream*/) override {
    Queue& queue = queues_[static_cast<size_t>(ticket.way)];
    while (queue.done < ticket.number) queue.RunOne();
  }

  void Finish() override {
    for (Queue& queue : queues_) {
      while (!queue.pending.empty()) queue.RunOne();
    }
  }

 private:
  struct Pending {
    void* to;
    const void* from;
    int64_t bytes;
  };
  struct Queue {
    void RunOne() {
      std::memcpy(pending.front().to, pending.front().from, pending.front().bytes);
      pending.pop_front();
      ++done;
    }

    std::deque<Pending> pending;
    int64_t done = 0;
  };

  std::array<Queue, 2> queues_;
};

void Exchange(std::unique_ptr<Link>& link) {
  Follower::For(TestDevice()).WithMemory([&](Allocator& /*allocator*/, Pager& pager) {
    link = pager.ExchangeLink(std::move(link));
  });
}

}  // namespace

c10::Device TestDevice() {
  at::set_num_threads(1);  // The tensors are tiny, and threads would only wait for each other.
  const char* name = std::getenv("LOWTIDE_TEST_DEVICE");
  return OpenDevice(name != nullptr ? name : "cpu").value();
}

Subject OnTestDevice() {
  Subject subject;
  subject.device = TestDevice();
  return subject;
}

void CheckPager() {
  Follower::For(TestDevice()).WithMemory([](Allocator& /*allocator*/, Pager& pager) {
    EXPECT_EQ(pager.Check(), absl::OkStatus());
  });
}

LateCopies::LateCopies() {
  if (!TestDevice().is_cpu()) return;
  own_ = std::make_unique<LateLink>();
  Exchange(own_);
  mallopt(M_PERTURB, kJunk);
}

LateCopies::~LateCopies() {
  if (own_) Exchange(own_);
  mallopt(M_PERTURB, 0);
}

}  // namespace lowtide::core
