#pragma once

#include "kvdepot/layout.h"
#include "kvdepot/v1/cache.pb.h"

namespace kvdepot::rpc {

inline v1::Namespace ToMessage(const Namespace& name_space) {
  v1::Namespace message;
  message.set_model(name_space.model);
  message.set_revision(name_space.revision);
  message.set_ranks(name_space.ranks);
  message.mutable_attributes()->insert(name_space.attributes.begin(), name_space.attributes.end());
  return message;
}

}  // namespace kvdepot::rpc
