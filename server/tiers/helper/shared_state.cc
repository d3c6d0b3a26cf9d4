#include "server/tiers/helper/shared_state.h"

#include <absl/time/clock.h>

#include <cstring>
#include <set>

#include "common/hash.h"
#include "common/status.h"
#include "common/text.h"
#include "server/tiers/record_format.h"

namespace kvdepot::tiers::helper {
namespace {

constexpr size_t kChecksumBytes = sizeof(uint64_t);

std::string TextOf(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::string ValueOf(const std::string& key, const std::string& text) {
  const std::string covered = key + text;
  return TextOf(StoredForm(ChecksumOf(std::as_bytes(std::span(covered))))) + text;
}

}  // namespace

std::string SharedState::KeyOfToken(const Key& id) const {
  return store_.KeyOfState("token-" + HexOf(id));
}

absl::StatusOr<std::vector<Lineage>> SharedState::LineagesOf(std::span<const Scope> scopes,
                                                             absl::Time deadline) {
  std::set<Key> ids = {TokenId(Breadth::kEverything, {})};
  for (const Scope& scope : scopes) {
    for (const Breadth breadth : kBreadths) ids.insert(TokenId(breadth, scope));
  }
  std::vector<Store::Range> ranges;
  ranges.reserve(ids.size());
  for (const Key& id : ids) ranges.push_back({KeyOfToken(id), kChecksumBytes + sizeof(Key)});

  Texts tokens;
  KVD_ASSIGN_OR_RETURN(Texts missing, ReadTokens(ranges, tokens, deadline));
  // Of several daemons that miss a token, the first wins, and its write may take a moment to show.
  for (int tries = 0; !missing.empty(); ++tries) {
    if (tries == 4) return store_.Fail("its store drops new keys at once; give that more room");
    absl::SleepFor(std::min(tries * absl::Milliseconds(20), deadline - absl::Now()));
    KVD_RETURN_IF_ERROR(Write(missing, /*replace=*/false, deadline));
    KVD_ASSIGN_OR_RETURN(missing, ReadTokens(ranges, tokens, deadline));
  }
  const auto token_of = [&](const Key& id) {
    Key token{};
    std::ranges::copy(tokens.at(KeyOfToken(id)), token.begin());
    return token;
  };
  std::vector<Lineage> lineages;
  lineages.reserve(scopes.size());
  for (const Scope& scope : scopes) lineages.push_back(LineageFrom(scope, token_of));
  return lineages;
}

absl::StatusOr<SharedState::Texts> SharedState::ReadTokens(std::span<const Store::Range> ranges,
                                                           Texts& tokens, absl::Time deadline) {
  const absl::Time silent = absl::Now() + timeout_;
  absl::StatusOr<Texts> found = Read(ranges, std::min(deadline, silent));
  if (absl::IsDeadlineExceeded(found.status()) && silent < deadline) {
    return store_.Fail(fmt::format("no answer for {}; check it and its store, or raise the timeout",
                                   absl::FormatDuration(timeout_)));
  }
  KVD_ASSIGN_OR_RETURN(tokens, std::move(found));
  Texts missing;
  for (const Store::Range& range : ranges) {
    if (!tokens.contains(range.key)) missing[range.key] = BytesOf(NumberedToken(0));
  }
  return missing;
}

absl::Status SharedState::RenewToken(const Key& id, absl::Time deadline) {
  const Texts token = {{KeyOfToken(id), std::string(BytesOf(RandomKey()))}};
  const Store::Range range{KeyOfToken(id), kChecksumBytes + sizeof(Key)};
  const absl::StatusOr<Texts> before = Read({&range, 1}, deadline);
  KVD_RETURN_IF_ERROR(Write(token, /*replace=*/true, deadline));
  // The helper's word is not enough. Another daemon's purge may have come since, which is as good.
  KVD_ASSIGN_OR_RETURN(const Texts after, Read({&range, 1}, deadline));
  if (after == token || (before.ok() && after != *before)) return absl::OkStatus();
  return store_.Fail("it did not store the purge token; restart it, and purge again");
}

absl::StatusOr<std::optional<std::string>> SharedState::ReadNote(const std::string& name,
                                                                 absl::Time deadline) {
  const std::string key = store_.KeyOfState(name);
  const Store::Range start{.key = key, .bytes = kChecksumBytes, .is_whole = false};
  std::optional<std::string> checksum;
  const auto take = [&](size_t /*range*/, std::span<const std::byte> bytes) {
    checksum = TextOf(bytes);
  };
  KVD_RETURN_IF_ERROR(store_.Get({&start, 1}, take, deadline));
  if (!checksum) return std::nullopt;
  {
    const absl::MutexLock lock(&mutex_);
    const std::string& last = last_notes_[key];
    if (!last.empty() && last.substr(0, kChecksumBytes) == checksum)
      return last.substr(kChecksumBytes);
  }
  const Store::Range whole{key, Store::kLargestValue};
  KVD_ASSIGN_OR_RETURN(Texts found, Read({&whole, 1}, deadline));
  if (found.empty()) return std::nullopt;
  const absl::MutexLock lock(&mutex_);
  last_notes_[key] = ValueOf(key, found[key]);
  return found[key];
}

absl::Status SharedState::WriteNote(const std::string& name, const std::string& text,
                                    absl::Time deadline) {
  if (kChecksumBytes + text.size() > Store::kLargestValue) {
    return absl::ResourceExhaustedError("the note " + name + " is too long for a helper");
  }
  return Write({{store_.KeyOfState(name), text}}, /*replace=*/true, deadline);
}

absl::StatusOr<SharedState::Texts> SharedState::Read(std::span<const Store::Range> ranges,
                                                     absl::Time deadline) {
  Texts values;
  const auto take = [&](size_t range, std::span<const std::byte> bytes) {
    values[ranges[range].key] = TextOf(bytes);
  };
  KVD_RETURN_IF_ERROR(store_.Get(ranges, take, deadline));
  for (auto& [key, value] : values) {
    std::string text = value.substr(std::min(kChecksumBytes, value.size()));
    // It is not replaced, or one broken helper would empty the store for all.
    if (ValueOf(key, text) != value) {
      return store_.Fail(fmt::format(
          "it returns a damaged {}; restart it, and if that lasts, delete the key and purge all",
          Quote(key)));
    }
    value = std::move(text);
  }
  return values;
}

absl::Status SharedState::Write(const Texts& texts, bool replace, absl::Time deadline) {
  std::vector<std::string> values;
  std::vector<Store::Range> ranges;
  for (const auto& [key, text] : texts) {
    ranges.push_back({key, values.emplace_back(ValueOf(key, text)).size()});
  }
  const auto fill = [&](size_t value, std::span<std::byte> bytes) {
    std::memcpy(bytes.data(), values[value].data(), bytes.size());
  };
  const auto ignore = [](size_t /*value*/, bool /*was_present*/) {};
  return store_.Put(ranges, {.replace = replace, .keep = true}, fill, ignore, deadline);
}

}  // namespace kvdepot::tiers::helper
