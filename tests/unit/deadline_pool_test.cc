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

}  // namespace
}  // namespace kvdepot::test
