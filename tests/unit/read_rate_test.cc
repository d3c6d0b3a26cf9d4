#include "server/depot/lower/read_rate.h"

#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

absl::Time Second(double seconds) { return absl::FromUnixSeconds(1000) + absl::Seconds(seconds); }

TEST(TiersReadRate, ItCountsBusyTimeOnceAndForgetsWhenNothingIsRead) {
  depot::ReadRate rate;
  rate.Begin(Second(0));
  rate.End(1000, Second(0.01));
  EXPECT_EQ(rate.Current(Second(1)), std::nullopt);

  // Two reads overlap, after a pause.
  rate.Begin(Second(5));
  rate.Begin(Second(5.25));
  rate.End(499'000, Second(5.5));
  rate.End(500'000, Second(5.99));
  EXPECT_NEAR(rate.Current(Second(15)).value_or(0), 1e6, 1);

  EXPECT_EQ(rate.Current(Second(17)), std::nullopt);
  EXPECT_NEAR(rate.last(), 1e6, 1);
  rate.Begin(Second(17));
  rate.End(3'000'000, Second(18));
  EXPECT_NEAR(rate.Current(Second(18)).value_or(0), 3e6, 1);
}

TEST(TiersReadRate, ItFollowsATierThatSlowsDown) {
  depot::ReadRate rate;
  for (int second = 0; second < 110; ++second) {
    rate.Begin(Second(second));
    rate.End(second < 100 ? 1'000'000'000 : 100'000'000, Second(second + 1));
  }
  EXPECT_NEAR(rate.last(), 1e8, 1e6);
}

}  // namespace
}  // namespace kvdepot::test
