#pragma once

#include <yaml-cpp/yaml.h>

#include <string>
#include <vector>

namespace kvdepot::config {

// As YAML::LoadAll, and throws as it does. That one never returns if a document starts with a
// comma.
std::vector<YAML::Node> LoadDocuments(const std::string& text);

}  // namespace kvdepot::config
