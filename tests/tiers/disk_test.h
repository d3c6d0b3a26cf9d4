#pragma once

#include <map>

#include "tests/tiers/tier_test.h"

namespace kvdepot::test::stores {

class DiskTest : public testing::Test {
 protected:
  // Closes the tier first, if it is open.
  Tier& Open() {
    tier_.reset();
    tier_ = Must(tiers::OpenDisk(options_));
    return *tier_;
  }

  std::filesystem::path File(const std::string& ending) const {
    return std::filesystem::path(options_.path) / ("kvdepot." + ending);
  }

  // Each file's time of change, and a hash of its bytes.
  auto Snapshot() const {
    std::map<std::string, std::pair<int64_t, size_t>> files;
    for (const auto& file : std::filesystem::directory_iterator(options_.path)) {
      files[file.path()] = {file.last_write_time().time_since_epoch().count(),
                            std::hash<std::string>()(ReadWhole(file))};
    }
    return files;
  }

  const ScratchFolder scratch_;
  tiers::DiskOptions options_ = {.path = scratch_.path() / "tier", .bytes = 8 * kMiB};
  std::unique_ptr<Tier> tier_;
};

}  // namespace kvdepot::test::stores
