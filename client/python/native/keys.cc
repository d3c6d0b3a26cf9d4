#include "kvdepot/keys.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "client/python/native/module.h"
#include "common/status.h"

namespace kvdepot::python {
namespace {

std::string StringOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::list ListOf(const std::vector<Key>& keys) {
  nb::list list;
  for (const Key& key : keys) list.append(nb::bytes(key.data(), key.size()));
  return list;
}

nb::list FromTokens(const std::vector<int32_t>& tokens, uint32_t chunk_tokens, std::string adapter,
                    std::string salt, const std::vector<std::pair<uint64_t, nb::bytes>>& media) {
  KeyScope scope{.adapter = std::move(adapter), .salt = std::move(salt)};
  for (const auto& [first_token, digest] : media) {
    scope.media.push_back({first_token, StringOf(digest)});
  }
  return ListOf(WithoutGil([&] { return KeysFromTokens(tokens, chunk_tokens, scope); }));
}

nb::list FromHashes(const std::vector<nb::bytes>& hashes, const std::string& adapter,
                    const std::string& salt) {
  std::vector<std::string> strings(hashes.size());
  std::ranges::transform(hashes, strings.begin(), StringOf);
  return ListOf(WithoutGil([&] { return KeysFromHashes(strings, adapter, salt); }));
}

}  // namespace

std::vector<Key> KeysOf(const std::vector<nb::bytes>& keys) {
  std::vector<Key> result(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    if (keys[i].size() != sizeof(Key)) {
      RaiseIfError(InvalidArgument("keys[{}] has {} bytes, not {}; make keys with keys_from_tokens",
                                   i, keys[i].size(), sizeof(Key)));
    }
    std::memcpy(result[i].data(), keys[i].data(), sizeof(Key));
  }
  return result;
}

void BindKeys(nb::module_& module) {
  module.def("keys_from_tokens", FromTokens);
  module.def("keys_from_hashes", FromHashes);
}

}  // namespace kvdepot::python
