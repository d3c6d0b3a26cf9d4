// What the depot is asked, and what it answers. proto/kvdepot/v1/cache.proto explains each field.

#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "server/cache/writer.h"
#include "server/depot/attachment.h"
#include "server/depot/insight/miss_reason.h"
#include "server/layout/copy_plan.h"

namespace kvdepot::depot {

struct AttachRequest {
  Identity identity;
  uint32_t rank = 0;
  uint32_t chunk_tokens = 0;
  WorkerMemory memory;
  std::optional<Layout> layout;  // Its tensors lie wholly inside `memory`.
};

struct LookupRequest {
  enum class Ranks { kAll, kLocal, kOwn };  // The numbers are those of the protocol.

  Key attachment{};
  std::vector<Key> keys;
  absl::Duration patience;  // How long the caller will wait for the answer.
  bool second_try = false;
  double prefill_tokens_per_second = 0;
  uint64_t session = 0;  // A hash of its name; 0 for none.
  uint32_t prefills = 1;
  uint32_t salt = 0;  // A SaltTag.
  std::string request_id;
  uint32_t first_chunk = 0;
  Key parent{};
  uint64_t prompt_id = 0;  // A hash of it; 0 for none.
  Ranks ranks = Ranks::kAll;
  std::shared_ptr<const std::atomic<bool>> cancelled;  // May be null.
};

struct LookupResult {
  uint32_t hit_chunks = 0;
  uint32_t shared_chunks = 0;
  uint64_t lease = 0;
  std::chrono::milliseconds lease_time{};
  std::vector<uint32_t> absent_ranks;
  ByHitTier hits{};
  std::vector<uint32_t> lengths;
  std::vector<uint32_t> remote_ranks;
};

struct HintRequest {
  enum class Action { kRetain, kRelease, kPrefetch };

  Key attachment{};
  Action action = Action::kRetain;
  std::string name;
  std::vector<Key> keys;
  std::chrono::milliseconds time{};
  uint32_t salt = 0;
};

struct LocateRequest {
  static constexpr uint8_t kInHostPool = 1;
  static constexpr uint8_t kOnDisk = 2;

  Key attachment{};
  std::vector<Key> keys;
  std::vector<uint32_t> salts;  // One for each key.
};

struct SlotBuffer {
  uint32_t region = 0;
  uint64_t offset = 0;
};

struct Control {
  uint32_t entry = 0;
  uint32_t serial = 0;
  bool wait_for_ready = false;
};

struct Transfer {
  Key attachment{};
  std::vector<Key> keys;
  std::vector<std::variant<layout::Addresses, SlotBuffer>> addresses;
  std::optional<Control> control;
  cache::Clock::time_point deadline;
  std::shared_ptr<const std::atomic<bool>> cancelled;  // Never null.
};

struct LoadRequest {
  Transfer transfer;
  uint64_t lease = 0;
  bool keep_lease = false;
  bool by_layer = false;
};

struct LoadResult {
  absl::Status failure;
  std::vector<uint32_t> unfilled_chunks;
  uint64_t bytes = 0;
};

struct StoreRequest {
  Transfer transfer;
  uint32_t position = 0;
  Key parent{};
  bool ends_request = false;
  uint32_t salt = 0;
};

// Called exactly once, on any thread.
using LookupCallback = std::function<void(absl::StatusOr<LookupResult>)>;
using HintCallback = std::function<void(absl::StatusOr<uint32_t> cached_chunks)>;

// Called exactly once, on any thread, when the transfer touches the worker's memory no more. For a
// load, an error means that nothing was written.
using LoadCallback = std::function<void(absl::StatusOr<LoadResult>)>;
using StoreCallback = std::function<void(absl::StatusOr<cache::StoreTally>)>;

}  // namespace kvdepot::depot
