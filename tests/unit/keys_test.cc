// The expected keys come from Python's hashlib, following docs/protocol.md.

#include "kvdepot/keys.h"

#include <fmt/ranges.h>

#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

std::string Hex(const Key& key) { return fmt::format("{:02x}", fmt::join(key, "")); }

TEST(ClientKeys, TokensHashAsDocumentedAndAPartialChunkHasNoKey) {
  const std::vector<int32_t> tokens = {1, 2, 3, -4, 5};
  const std::vector<Key> keys = KeysFromTokens(tokens, 2, {"lora", "salt", {{3, "image"}}});
  ASSERT_EQ(keys.size(), 2);
  EXPECT_EQ(Hex(keys[0]), "9b574cc9957647e34728c6534e653999");
  EXPECT_EQ(Hex(keys[1]), "c0d0e45e010a07d59601c4eccb4735ce");
}

TEST(ClientKeys, AnEnginesHashesAreChainedAsDocumented) {
  const std::vector<std::string> hashes = {"one", "two"};
  EXPECT_EQ(Hex(KeysFromHashes(hashes, "lora", "salt").at(1)), "0b786624b35de89b9f3bc1e8599ead45");
}

}  // namespace
}  // namespace kvdepot::test
