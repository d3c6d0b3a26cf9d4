#include "server/cache/labels.h"

#include <cstring>
#include <nlohmann/json.hpp>

namespace kvdepot::cache {

std::string SpaceLabel::Encode() const {
  const nlohmann::json fields = {{"serial", serial},
                                 {"id", space.id},
                                 {"reach", space.reach.value_or(0)},
                                 {"object_bytes", space.object_bytes},
                                 {"coded_bytes", space.coded_bytes},
                                 {"tenant", space.tenant},
                                 {"namespace_id", space.name_space},
                                 {"shard", space.shard},
                                 {"group", space.group},
                                 {"replicated", space.replicated},
                                 {"model", space.description->model},
                                 {"revision", space.description->revision},
                                 {"ranks", space.description->ranks},
                                 {"attributes", space.description->attributes}};
  std::string label;
  nlohmann::json::to_cbor(fields, label);
  return label;
}

std::optional<SpaceLabel> SpaceLabel::Decode(std::string_view label) try {
  const nlohmann::json fields = nlohmann::json::from_cbor(label);
  const uint32_t reach = fields.at("reach");
  Namespace description{fields.at("model"), fields.at("revision"), fields.at("ranks")};
  fields.at("attributes").get_to(description.attributes);
  return SpaceLabel{fields.at("serial"),
                    {.id = fields.at("id").get<Key>(),
                     .reach = reach > 0 ? Reach(reach) : std::nullopt,
                     .object_bytes = fields.at("object_bytes"),
                     .coded_bytes = fields.at("coded_bytes"),
                     .tenant = fields.at("tenant"),
                     .name_space = fields.at("namespace_id").get<Key>(),
                     .shard = fields.at("shard"),
                     .group = fields.at("group"),
                     .replicated = fields.at("replicated"),
                     .description = std::make_shared<Namespace>(std::move(description))}};
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

std::optional<ObjectLabel> ObjectLabel::Decode(std::string_view label) {
  static_assert(sizeof(ObjectLabel) == 56 && std::endian::native == std::endian::little);
  ObjectLabel decoded;
  if (label.size() != sizeof(decoded)) return std::nullopt;
  std::memcpy(&decoded, label.data(), sizeof(decoded));
  return decoded;
}

}  // namespace kvdepot::cache
