// The programs whose speed is a tier's limit.

#pragma once

#include "bench/tiers/private_server.h"
#include "bench/tiers/private_store.h"
#include "bench/tiers/trial.h"

namespace kvdepot::bench {

// fio, on a file in the folder. It does its I/O as a disk tier in this `mode` does.
absl::StatusOr<Yardstick> FioYardstick(const TierLoad& load, const std::filesystem::path& folder,
                                       const std::string& mode);

// The server's own benchmark. The server must outlive it.
absl::StatusOr<Yardstick> ServerYardstick(const TierLoad& load, PrivateServer& server);

// The client of the store's makers, which has stored its values by then. It only reads.
absl::StatusOr<Yardstick> OwnClientYardstick(const TierLoad& load, const PrivateStore& store);

}  // namespace kvdepot::bench
