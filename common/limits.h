// The bounds on what a client may ask for. docs/protocol.md lists them for users.

#pragma once

#include <cstddef>
#include <cstdint>

namespace kvdepot {

inline constexpr uint64_t kKiB = 1024;
inline constexpr uint64_t kMiB = 1024 * kKiB;
inline constexpr uint64_t kGiB = 1024 * kMiB;

namespace limits {

inline constexpr int kMessageBytes = 16 * kMiB;
inline constexpr size_t kMessageFields = 256 * kKiB;  // At every depth; a packed list is one.
inline constexpr size_t kMessageNumbers = 4 * kMiB;   // In packed lists.
inline constexpr size_t kNameBytes = 1024;
inline constexpr size_t kAttributes = 64;
inline constexpr size_t kKeyOptions = 512;
inline constexpr size_t kKeyOptionBytes = 256;  // With its name.

inline constexpr size_t kAttachments = 1024;
inline constexpr uint32_t kRanks = 1024;
inline constexpr size_t kRegions = 2048;
inline constexpr size_t kDescriptors = 16384;  // Waiting on the descriptor socket, in all.

inline constexpr size_t kLayers = 1024;
inline constexpr size_t kLayerHeads = 8192;  // Of all layers that are stored by head.
inline constexpr size_t kAxes = 8;
inline constexpr size_t kGroups = 128;
inline constexpr uint64_t kStripsPerTensor = 64;
inline constexpr uint32_t kChunkTokens = 65536;
inline constexpr uint64_t kObjectBytes = kGiB;

inline constexpr size_t kKeys = 65536;
inline constexpr uint64_t kTransferTokens = 2 * kMiB;
inline constexpr uint64_t kTransferAddresses = 16 * kMiB;  // See Operation::CountAddresses.
// These three hold for loads and for stores apart, so that stores never keep a load out.
inline constexpr uint32_t kPendingTransfers = 2048;                // For each attachment.
inline constexpr uint64_t kPendingAddresses = kTransferAddresses;  // In all of those.
inline constexpr uint64_t kAllPendingAddresses = 64 * kMiB;        // Of all attachments.
inline constexpr uint32_t kDefaultTimeoutMs = 30'000;
inline constexpr uint32_t kTimeoutMs = 600'000;

inline constexpr size_t kLeases = 65536;
inline constexpr size_t kLeasedObjects = 16 * kMiB;  // Counted once for each lease and rank.

inline constexpr size_t kRetentions = 65536;
inline constexpr size_t kRetainedKeys = kMiB;  // Counted once for each retention.
inline constexpr uint32_t kRetainMs = 24 * 3'600'000;
inline constexpr uint32_t kPrefetchMs = 300'000;

}  // namespace limits
}  // namespace kvdepot
