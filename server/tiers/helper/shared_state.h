#pragma once

#include <map>

#include "server/tiers/helper/store.h"

namespace kvdepot::tiers::helper {

// The purge tokens and notes that all daemons of a store share. Each value is a checksum, of its
// key and its text, and then the text. Thread-safe.
class SharedState {
 public:
  // The store must outlive it. If that takes longer than `timeout` over some tokens, it is down.
  SharedState(Store& store, absl::Duration timeout) : store_(store), timeout_(timeout) {}

  // Makes the tokens that are missing.
  absl::StatusOr<std::vector<Lineage>> LineagesOf(std::span<const Scope> scopes,
                                                  absl::Time deadline);
  absl::Status RenewToken(const Key& id, absl::Time deadline);

  // Unset if there is none. Reading an unchanged one moves only its checksum.
  absl::StatusOr<std::optional<std::string>> ReadNote(const std::string& name, absl::Time deadline);
  absl::Status WriteNote(const std::string& name, const std::string& text, absl::Time deadline);

 private:
  using Texts = std::map<std::string, std::string>;  // By key.

  std::string KeyOfToken(const Key& id) const;
  // Adds the tokens that the store has, and returns new ones for the others.
  absl::StatusOr<Texts> ReadTokens(std::span<const Store::Range> ranges, Texts& tokens,
                                   absl::Time deadline);
  absl::StatusOr<Texts> Read(std::span<const Store::Range> ranges, absl::Time deadline);
  absl::Status Write(const Texts& texts, bool replace, absl::Time deadline);

  Store& store_;
  const absl::Duration timeout_;

  absl::Mutex mutex_;
  Texts last_notes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::tiers::helper
