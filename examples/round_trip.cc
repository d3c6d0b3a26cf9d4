// Stores a prompt's KV and loads it into other blocks. Start kvdepotd, then: round_trip [SOCKET]

#include <kvdepot/client.h>
#include <kvdepot/keys.h>

#include <algorithm>
#include <iostream>
#include <numeric>

namespace {

constexpr size_t kBlocks = 8;
constexpr size_t kBlockTokens = 16;
constexpr size_t kTokenBytes = 128 * 2;
constexpr size_t kBlockBytes = kBlockTokens * kTokenBytes;

absl::Status RoundTrip(const std::string& socket) {
  // One key-only layer of [block, token, 128] in bfloat16. On a GPU, `data` is a device pointer
  // and `host_memory` stays empty.
  const absl::StatusOr<kvdepot::SharedMemory> memory =
      kvdepot::SharedMemory::Create(kBlocks * kBlockBytes);
  if (!memory.ok()) return memory.status();
  const std::span<std::byte> cache = memory->bytes();
  using enum kvdepot::AxisRole;
  const kvdepot::Layer layer{.name = "layers.0",
                             .dtype = {"bfloat16", 2},
                             .tensors = {{.data = cache.data(),
                                          .axes = {{kPage, kBlocks, kBlockBytes},
                                                   {kSlot, kBlockTokens, kTokenBytes},
                                                   {kChannel, 128, 2}}}}};

  const auto created = kvdepot::Client::Create({.socket = socket,
                                                .name_space = {.model = "example", .revision = "1"},
                                                .layout = kvdepot::Layout{.layers = {layer}},
                                                .host_memory = {*memory}});
  if (!created.ok()) return created.status();
  kvdepot::Client& client = **created;
  // An engine need not wait: until the client is attached, every lookup is a miss.
  if (absl::Status status = client.WaitUntilAttached(std::chrono::seconds(5)); !status.ok())
    return status;

  // "Compute" a prompt of two blocks into blocks 0 and 1, and store it.
  std::vector<int32_t> tokens(2 * kBlockTokens);
  std::iota(tokens.begin(), tokens.end(), 1000);
  for (size_t i = 0; i < 2 * kBlockBytes; ++i) cache[i] = static_cast<std::byte>(i % 251);
  const std::vector<kvdepot::Key> keys = kvdepot::KeysFromTokens(tokens, client.chunk_tokens());
  const std::vector<int64_t> computed = {0, 1};
  const kvdepot::Outcome stored =
      client.Store({.keys = keys, .addresses = {kvdepot::Blocks{computed}}, .ends_request = true})
          .Wait();
  if (!stored.status.ok()) return stored.status;

  // Later, in this process or another: look it up, and load the hit into blocks 5 and 6.
  const kvdepot::Hit hit = client.Lookup(keys).get();
  const std::vector<int64_t> fresh = {5, 6};
  const kvdepot::Outcome loaded =
      client
          .Load({.keys = std::span(keys).first(hit.chunks),
                 .addresses = {kvdepot::Blocks{std::span(fresh).first(hit.chunks)}},
                 .lease = hit.lease})
          .Wait();
  if (!loaded.status.ok())
    return loaded.status;  // An engine would recompute loaded.unfilled_chunks.

  const bool same =
      std::ranges::equal(cache.first(loaded.bytes), cache.subspan(5 * kBlockBytes, loaded.bytes));
  std::cout << hit.chunks << " chunks hit, and their bytes " << (same ? "match" : "differ") << '\n';
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = RoundTrip(argc > 1 ? argv[1] : "");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
