#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "server/depot/lower/lower_tiers.h"

namespace kvdepot::depot {

// Keeps what an operator has done, and the names of namespaces, wherever the cache outlasts the
// daemon: as a JSON object in each folder of the disk tier and in that of a surviving pool. Without
// such a folder it keeps nothing. Calls for one name must not overlap.
class Notes {
 public:
  // May throw, and the copy then counts as damaged.
  using Reader = absl::FunctionRef<void(const nlohmann::json&)>;

  enum Place : uint8_t { kAnywhere, kDisk, kPool };

  // The tiers must outlive it. `pool_path` may be empty.
  Notes(const LowerTiers& tiers, std::string pool_path)
      : tiers_(tiers), pool_path_(std::move(pool_path)) {}

  bool has_folder() const { return tiers_.disk() != nullptr || !pool_path_.empty(); }

  // Gives each copy to `read`, the oldest first. Returns false, and warns, if one is damaged.
  absl::StatusOr<bool> Read(const std::string& name, Reader read, Place place = kAnywhere) const;
  // Fails unless it reaches every folder.
  absl::Status Write(const std::string& name, nlohmann::json note) const;

 private:
  const LowerTiers& tiers_;
  const std::string pool_path_;
};

// For a Reader. Throws unless the text is 32 hexadecimal digits.
Key KeyInNote(const std::string& hex);

// Gives a note's text to `read`. Returns false if it is damaged.
bool ParseNote(const std::string& text, Notes::Reader read);
std::string TextOfNote(const nlohmann::json& note);

}  // namespace kvdepot::depot
