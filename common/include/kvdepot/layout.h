// Describes a model and its KV memory. These types mirror proto/kvdepot/v1, which documents each
// field in full, with plain pointers in place of regions. docs/layouts.md has worked examples.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace kvdepot {

// What computed the KV. Workers share only if their namespaces, layouts and tenants are equal.
struct Namespace {
  std::string model;
  std::string revision;  // Identifies the weights: a commit hash, or a digest of the files.
  uint32_t ranks = 1;
  std::map<std::string, std::string> attributes;  // All else that changes the bytes.

  bool operator==(const Namespace&) const = default;
};

// The numbers are those of the protocol.
enum class AxisRole {
  kKeyValue = 1,  // Keys, then values.
  kPage = 2,      // Physical pages. Absent in a flat pool of slots.
  kSlot = 3,      // Token slots in a page. Absent in opaque pages.
  kHead = 4,
  kChannel = 5,  // Anything else. May repeat.
};

struct Axis {
  AxisRole role = AxisRole::kChannel;
  uint64_t size = 0;
  uint64_t stride = 0;  // In bytes.
};

struct Tensor {
  void* data = nullptr;
  std::vector<Axis> axes;
};

struct DataType {
  std::string name;
  uint32_t bytes = 0;  // 1, 2 or 4.
};

// Which of a layer's KV heads a rank holds: as many as its head axis has, or one if it has none.
struct Heads {
  uint32_t first = 0;
  uint32_t total = 0;  // In the whole model. It is 1 for MLA.

  bool operator==(const Heads&) const = default;
};

struct Layer {
  std::string name;
  DataType dtype;
  std::vector<Tensor> tensors;  // One, or keys and values.
  std::optional<uint32_t> window_tokens;
  bool recurrent = false;
  uint32_t pages_per_block = 1;
  uint32_t tokens_per_slot = 1;
  std::optional<uint32_t> replica_of;  // The lowest rank that holds the same bytes.
  std::optional<Heads> heads;          // Stores each head apart, for any rank that holds it.
};

// Layers that share one space of block ids in the engine.
struct EngineGroup {
  std::vector<uint32_t> layers;
  uint32_t tokens_per_block = 0;
  std::optional<uint32_t> null_block;
};

struct Layout {
  std::vector<Layer> layers;
  std::vector<EngineGroup> engine_groups;  // None means one group of all layers.
};

}  // namespace kvdepot
