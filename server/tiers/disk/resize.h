// Changing the size of a folder in place. The plan goes to a journal first, and carrying it out can
// be repeated, so a kill at any point loses nothing more. The journal is the only extra space.

#pragma once

#include "server/tiers/disk/folder.h"

namespace kvdepot::tiers::disk {

// Chooses the records to keep and their places, and writes the journal. If not all fit, it keeps
// the most recently written prompts, each from its first chunk on. Requires that both manifests
// have the same number of data files.
absl::Status PlanResize(const Folder& folder, const Manifest& to);

// Carries out the folder's journal, if it has one. The caller has locked the folder.
absl::Status FinishResize(const std::filesystem::path& folder);

}  // namespace kvdepot::tiers::disk
