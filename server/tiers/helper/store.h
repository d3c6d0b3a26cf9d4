#pragma once

#include <absl/functional/function_ref.h>

#include "common/limits.h"
#include "server/tiers/meter.h"

namespace kvdepot::tiers::helper {

class Link;

// The store behind a helper. Nothing that it returns can be trusted. Every call returns by its
// deadline, and calls back on the caller's thread. Thread-safe.
class Store {
 public:
  static constexpr uint64_t kLargestValue = 16 * kMiB + 64 * kKiB;

  struct Description {
    std::string name;
    bool wants_packs = false;
    absl::Duration answer_time;
    std::vector<std::string> warnings;
  };
  struct Range {
    std::string key;
    uint64_t bytes = 0;
    uint64_t offset = 0;
    bool is_whole = true;  // It is expected to cover the whole value.
  };
  struct PutOptions {
    bool replace = false;
    bool keep = false;  // The store should never evict them.
  };
  struct Page {
    std::vector<std::string> keys;
    std::string next_token;  // Empty after the last.
  };
  // Each has the index of a range. The bytes are valid only while it runs.
  using Take = absl::FunctionRef<void(size_t, std::span<const std::byte>)>;
  using Fill = absl::FunctionRef<void(size_t, std::span<std::byte>)>;
  using OnStored = absl::FunctionRef<void(size_t, bool was_present)>;

  // The meter must outlive it.
  Store(const ClusterOptions& options, Meter& meter);
  ~Store();

  std::string KeyOfPart(const Key& record_id, uint64_t part) const;
  std::string KeyOfState(const std::string& name) const { return prefix_ + "/state/" + name; }
  std::string record_prefix() const { return prefix_ + "/records/"; }

  // Connects, if it never has.
  absl::StatusOr<Description> Describe(absl::Time deadline);
  // Does no I/O. Unset if it has never connected.
  std::optional<Description> description() const;
  bool reachable() const;
  bool wants_packs() const;

  absl::StatusOr<std::vector<bool>> Exists(std::span<const std::string> keys, absl::Time deadline);
  // Calls back for the values that are there, in order. Both may fail after some have succeeded.
  absl::Status Get(std::span<const Range> ranges, Take take, absl::Time deadline);
  absl::Status Put(std::span<const Range> values, PutOptions options, Fill fill, OnStored on_stored,
                   absl::Time deadline);
  absl::Status Delete(std::span<const std::string> keys, absl::Time deadline);
  absl::StatusOr<Page> ListRecords(const std::string& page_token, absl::Time deadline);

  // Counts a fault of the helper's, and leaves it alone for a while. Returns the error to pass on.
  absl::Status Fail(const std::string& cause);

 private:
  template <typename Method, typename Request>
  auto Ask(Method method, Request request, absl::Time deadline);
  // Spreads the ranges over calls, of which a few are under way at a time. Both functions get the
  // index of a range, and its bytes in the buffer.
  template <typename Method, typename Request, typename Finish>
  absl::Status Transfer(Method method, const Request& common, std::span<const Range> ranges,
                        Fill prepare, Finish finish, absl::Time deadline);
  absl::Status Late();

  const std::string prefix_;
  Meter& meter_;
  const std::unique_ptr<Link> link_;
};

// What the shared buffer takes of the daemon's memory.
uint64_t BufferBytes();

}  // namespace kvdepot::tiers::helper
