// The queue in which lookups wait for the lower tiers.

#include "server/depot/lower/deadline_pool.h"

#include <absl/synchronization/notification.h>
#include <absl/time/clock.h>

#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

TEST(TiersDeadlinePool, AQueuedTaskExpiresInTimeAndTheRestRunByDeadline) {
  absl::Notification running;
  absl::Notification expired;
  std::string order;
  {
    depot::DeadlinePool pool("test", 1);
    const auto post = [&](absl::Duration time, char name) {
      pool.Post({absl::Now() + time, [&order, name] { order += name; }, [&] { expired.Notify(); }});
    };
    pool.Post({absl::InfiniteFuture(), [&] {
                 running.Notify();
                 EXPECT_TRUE(expired.WaitForNotificationWithTimeout(absl::Minutes(1)));
               }});
    running.WaitForNotification();
    post(absl::Hours(2), 'b');
    post(absl::Hours(1), 'a');
    post(absl::Milliseconds(10), 'x');
    expired.WaitForNotificationWithTimeout(absl::Minutes(1));
  }
  EXPECT_EQ(order, "ab");
}

TEST(TiersDeadlinePool, ATaskWaitsForTheChunkThatItNeedsWhileLaterOnesRun) {
  const Key chunk{1};
  absl::Notification running;
  absl::Notification other_ran;
  std::string order;
  {
    depot::DeadlinePool pool("test", 2);
    const auto read = [&] {
      running.Notify();
      EXPECT_TRUE(other_ran.WaitForNotificationWithTimeout(absl::Minutes(1)));
      order += 'a';
    };
    pool.Post({.deadline = absl::InfiniteFuture(), .run = read, .works_on = chunk});
    running.WaitForNotification();
    pool.Post({.deadline = absl::Now() + absl::Hours(1),
               .run = [&] { order += 'b'; },
               .needs = [&](const Key& key) { return key == chunk; }});
    pool.Post({absl::InfiniteFuture(), [&] {
                 order += 'c';
                 other_ran.Notify();
               }});
  }
  EXPECT_EQ(order, "cab");
}

}  // namespace
}  // namespace kvdepot::test
