#pragma once

#include <CLI/CLI.hpp>

#include "client/cpp/admin.h"

namespace kvdepot::cli {

// The options that every command takes.
struct CommonOptions {
  void AddTo(CLI::App& app);

  // The one that was named, or else the one that FindSocket finds.
  std::string Socket() const;
  // Reads the files that the options name.
  absl::StatusOr<client::AdminTarget> Target() const;
  // For when there is no daemon at Target(): adds where else we have looked.
  absl::Status WithOtherPlaces(const absl::Status& status) const;

  bool json = false;
  std::string socket;
  std::string address;
  std::string token_file;
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
};

}  // namespace kvdepot::cli
