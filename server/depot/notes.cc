#include "server/depot/notes.h"

#include <spdlog/spdlog.h>

#include <map>
#include <nlohmann/json.hpp>

#include "common/hash.h"
#include "common/status.h"
#include "server/tiers/note_files.h"

namespace kvdepot::depot {
namespace {

constexpr absl::Duration kLongestNoteWrite = absl::Seconds(10);

}  // namespace

absl::StatusOr<bool> Notes::Read(const std::string& name, Reader read, Place place) const {
  std::vector<std::string> copies;
  if (LowerTier* const disk = tiers_.disk(); disk != nullptr && place != kPool) {
    KVD_ASSIGN_OR_RETURN(copies, disk->tier().ReadNote(name, absl::InfiniteFuture()));
  }
  if (!pool_path_.empty() && place != kDisk) {
    KVD_ASSIGN_OR_RETURN(std::optional<std::string> copy, tiers::ReadNoteIn(pool_path_, name));
    if (copy) copies.push_back(*std::move(copy));
  }

  bool is_sound = true;
  std::multimap<int64_t, const std::string*> by_time;
  for (const std::string& copy : copies) {
    is_sound &= ParseNote(
        copy, [&](const nlohmann::json& note) { by_time.emplace(note.at("saved"), &copy); });
  }
  for (const auto& [time, copy] : by_time) is_sound &= ParseNote(*copy, read);
  if (!is_sound) spdlog::warn("a copy of the file kvdepot.{} is damaged, and is ignored", name);
  return is_sound;
}

absl::Status Notes::Write(const std::string& name, nlohmann::json note) const {
  note["saved"] = absl::ToUnixMicros(absl::Now());
  const std::string text = TextOfNote(note);
  absl::Status status;
  if (LowerTier* const disk = tiers_.disk()) {
    status = disk->tier().WriteNote(name, text, absl::Now() + kLongestNoteWrite);
  }
  if (!pool_path_.empty()) status.Update(tiers::WriteNoteIn(pool_path_, name, text));
  if (status.ok()) return status;
  return absl::AbortedError(fmt::format(
      "it is in effect, but may not outlast a restart: {}; repair that, and do it again",
      MessageOf(status)));
}

Key KeyInNote(const std::string& hex) {
  const std::optional<Key> key = KeyFromHex(hex);
  if (!key) throw std::invalid_argument("not an id");
  return *key;
}

bool ParseNote(const std::string& text, Notes::Reader read) try {
  read(nlohmann::json::parse(text));
  return true;
} catch (const std::exception&) {
  return false;
}

std::string TextOfNote(const nlohmann::json& note) {
  return note.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace kvdepot::depot
