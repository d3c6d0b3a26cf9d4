#pragma once

#include <absl/base/config.h>
#include <gtest/gtest.h>

namespace kvdepot::test {

#if defined(ABSL_HAVE_ADDRESS_SANITIZER) || defined(ABSL_HAVE_THREAD_SANITIZER)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

}  // namespace kvdepot::test

#define SKIP_UNDER_SANITIZER(reason) \
  if (kvdepot::test::kSanitized) GTEST_SKIP() << "not under a sanitizer: " reason
