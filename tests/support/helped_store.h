#pragma once

#include "bench/tiers/private_store.h"
#include "tests/support/checks.h"

// For a test on a store of this kind. Any other kind needs nothing.
#define SKIP_WITHOUT_STORE(kind)                                                     \
  if (const absl::Status tools = ::kvdepot::test::FindStoreTools(kind); !tools.ok()) \
  GTEST_SKIP() << tools.message()

namespace kvdepot::test {

inline bool NeedsHelper(const std::string& kind) { return kind == "mooncake" || kind == "s3"; }

inline absl::Status FindStoreTools(const std::string& kind) {
  if (!NeedsHelper(kind)) return absl::OkStatus();
  absl::Status status = bench::FindTool({"kvdepot-" + kind}, "kvdepot[" + kind + "]").status();
  if (kind == "s3") status.Update(bench::FindTool({"weed"}, "seaweedfs").status());
  return status;
}

// A real Mooncake Store or S3 server, and one helper for it.
struct HelpedStore {
  explicit HelpedStore(const std::string& kind)
      : store(Must(bench::PrivateStore::Start({.kind = kind}))), helper(NewHelper()) {}

  std::unique_ptr<bench::PrivateHelper> NewHelper() const {
    return Must(bench::PrivateHelper::Start(store->HelperCommand()));
  }

  const std::unique_ptr<bench::PrivateStore> store;
  const std::unique_ptr<bench::PrivateHelper> helper;
};

}  // namespace kvdepot::test
