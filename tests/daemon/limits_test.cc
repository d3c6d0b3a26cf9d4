// Each limit of docs/protocol.md is refused by a daemon that has little memory to spare.

#include "common/limits.h"

#include <grpcpp/generic/generic_stub.h>
#include <sys/resource.h>

#include <deque>

#include "client/cpp/channel.h"
#include "proto/rpc.h"
#include "tests/sanitizers/skip.h"
#include "tests/support/example_layers.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using enum absl::StatusCode;
using enum AxisRole;

class FaultsLimits : public DaemonTest {
 protected:
  void SetUp() override {
    StartDaemon("64MiB", "lease_time: 10m\nhost_pool.max_objects: 100000");
    NewWorker().Store(PromptKeys(1, 1));     // The daemon's threads have started.
    if (!kSanitized) CapMemory(256 * kMiB);  // A sanitizer maps far more for itself.
  }

  void TearDown() override {
    EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 1)), 1);
    DaemonTest::TearDown();
  }

  // An allocation past the cap fails, which ends the daemon.
  void CapMemory(uint64_t more) {
    const uint64_t bytes = daemon().process().usage().data_bytes;
    ASSERT_GT(bytes, 0);
    const rlimit cap{bytes + more, bytes + more};
    ASSERT_EQ(prlimit(daemon().process().pid(), RLIMIT_DATA, &cap, nullptr), 0);
  }

  // They all lie over the same memory.
  ClientOptions OptionsOf(std::vector<Layer> layers, std::vector<EngineGroup> groups = {}) const {
    return {.name_space = {"limits", "1"},
            .layout = LayoutOf(std::move(layers), std::move(groups), memory_.bytes().data()),
            .host_memory = {memory_}};
  }
  absl::Status Attach(const ClientOptions& options) {
    return RawClient(socket(), options).Attach().status();
  }
  static Layer ByteLayer(std::vector<Axis> axes) {
    return {.dtype = {"uint8", 1}, .tensors = {{.axes = Dense(std::move(axes), 1)}}};
  }

  // Each is a transfer group of its own.
  static std::vector<Layer> OfEachType(const Layer& layer, size_t types) {
    std::vector<Layer> layers(types, layer);
    for (size_t i = 0; i < types; ++i) layers[i].dtype.name = std::to_string(i);
    return layers;
  }

  absl::Status SendBytes(const std::string& method, const std::string& bytes) {
    grpc::GenericStub stub(client::OpenChannel(socket()));
    grpc::ClientContext context;
    grpc::Slice slice(bytes);
    const grpc::ByteBuffer request(&slice, 1);
    grpc::ByteBuffer response;
    std::promise<grpc::Status> answer;
    stub.UnaryCall(&context, "/kvdepot.v1.Cache/" + method, {}, &request, &response,
                   [&](const grpc::Status& status) { answer.set_value(status); });
    return rpc::FromGrpc(answer.get_future().get());
  }

  const SharedMemory memory_ = Must(SharedMemory::Create(4 * kGiB));  // Hardly any is touched.
};
ON_THE_HOST(FaultsLimits);

// A field of the kind that has a length, in protobuf's encoding.
std::string WireField(int number, const std::string& value) {
  google::protobuf::UnknownFieldSet fields;
  fields.AddLengthDelimited(number, value);
  std::string bytes;
  fields.SerializeToString(&bytes);
  return bytes;
}

std::string NearlyAMessageOf(std::string part) {
  while (2 * part.size() <= limits::kMessageBytes) part += part;
  return part.substr(64);
}

TEST_P(FaultsLimits, MessagesThatWouldSwellWhenParsed) {
  const auto refused = FailsWith(kInvalidArgument, "past the limit of 262144 fields");
  const std::string empty_layers = NearlyAMessageOf(WireField(1, ""));
  EXPECT_THAT(SendBytes("Attach", WireField(7, empty_layers)), refused);
  EXPECT_THAT(SendBytes("Load", WireField(1, NearlyAMessageOf(WireField(3, "")))), refused);
  EXPECT_THAT(SendBytes("Lookup", NearlyAMessageOf(WireField(15, ""))), refused);
  const std::string blocks = WireField(1, WireField(1, NearlyAMessageOf("\2")));
  EXPECT_THAT(SendBytes("Store", WireField(1, WireField(3, blocks))), refused);

  EXPECT_THAT(SendBytes("Lookup", WireField(2, std::string(limits::kMessageBytes, 'k'))),
              FailsWith(kResourceExhausted, "larger than max"));
  for (const char* malformed : {"\x0a\x7f", "\x0b", "\x12\x01\xff"}) {
    EXPECT_THAT(SendBytes("Attach", malformed),
                FailsWith(kInvalidArgument, "not a valid kvdepot.v1.AttachRequest"));
  }
  EXPECT_THAT(SendBytes("Lookup", ""), FailsWith(kInvalidArgument, "attachment has 0 bytes"));
  EXPECT_THAT(SendBytes("Detach", WireField(1, std::string(16, 'x')) + WireField(15, "newer")),
              FailsWith(kNotFound, "attachment is unknown"));
}

TEST_P(FaultsLimits, NamesAttributesRanksAndRegions) {
  RawClient raw(socket(), OptionsOf({KeyOnlyLayer()}));
  const auto attach = [&](const auto& edit) {
    return raw.Attach([&](v1::AttachRequest& request, auto&) { edit(request); });
  };
  const std::string name(limits::kNameBytes + 1, 'n');
  EXPECT_THAT(attach([&](auto& r) { r.set_instance(name); }),
              FailsWith(kInvalidArgument, "instance has 1025 bytes"));
  EXPECT_THAT(attach([&](auto& r) { (*r.mutable_namespace_()->mutable_attributes())["a"] = name; }),
              FailsWith(kInvalidArgument, "attributes has 1025 bytes"));
  EXPECT_THAT(attach([&](auto& r) {
                for (size_t i = 0; i <= limits::kAttributes; ++i) {
                  (*r.mutable_namespace_()->mutable_attributes())[std::to_string(i)] = "";
                }
              }),
              FailsWith(kInvalidArgument, "attributes: 65 given"));
  EXPECT_THAT(attach([](auto& r) { r.mutable_namespace_()->set_ranks(limits::kRanks + 1); }),
              FailsWith(kInvalidArgument, "ranks is 1025"));
  EXPECT_THAT(attach([](auto& r) {
                for (size_t i = 0; i < limits::kRegions; ++i) *r.add_regions() = r.regions(0);
              }),
              FailsWith(kInvalidArgument, "regions: 2049 given"));
}

TEST_P(FaultsLimits, Layouts) {
  const auto refused = [](const char* text) { return FailsWith(kInvalidArgument, text); };
  EXPECT_OK(Attach(OptionsOf({limits::kLayers, KeyOnlyLayer()})));
  EXPECT_THAT(Attach(OptionsOf({limits::kLayers + 1, KeyOnlyLayer()})), refused("1025 given"));
  EXPECT_THAT(Attach(OptionsOf({ByteLayer({limits::kAxes + 1, {kChannel, 1}})})),
              refused("axes: 9 given"));
  EXPECT_THAT(Attach(OptionsOf({KeyOnlyLayer()}, {limits::kGroups + 1, {{}, 16}})),
              refused("engine_groups: 129 given"));
  EXPECT_THAT(Attach(OptionsOf(OfEachType(KeyOnlyLayer(), limits::kGroups + 1))),
              refused("129 transfer groups"));

  const Layer uneven{.dtype = {"uint8", 1},
                     .tensors = {{.axes = {{kPage, 1, 1 << 20},
                                           {kHead, 65, 1000},
                                           {kChannel, 65, 10},
                                           {kSlot, 2, 4},
                                           {kChannel, 2, 1}}}}};
  EXPECT_THAT(Attach(OptionsOf({uneven})), refused("unevenly spaced parts, and the limit is 64"));
  EXPECT_THAT(Attach(OptionsOf({ByteLayer({{kPage, 1 << 27}, {kSlot, 16}})})),
              refused("2^31 slots"));
  EXPECT_THAT(Attach(OptionsOf({ByteLayer({{kPage, 1}, {kSlot, limits::kChunkTokens + 1}})})),
              refused("65536"));
  EXPECT_THAT(Attach(OptionsOf({ByteLayer({{kPage, 1}, {kSlot, 1}, {kChannel, kGiB + 1}})})),
              refused("1 GiB an object"));
}

TEST_P(FaultsLimits, Transfers) {
  const auto store = [&](const ClientOptions& options, size_t keys, size_t blocks) {
    RawClient raw(socket(), options);
    Must(raw.Attach());
    return raw.Store(raw.TransferOf(std::vector<Key>(keys), Ids(blocks)));
  };
  EXPECT_THAT(store(OptionsOf({KeyOnlyLayer()}), limits::kKeys + 1, 1),
              FailsWith(kInvalidArgument, "up to 65536 keys"));
  EXPECT_THAT(store(OptionsOf({ByteLayer({{kPage, 1}, {kSlot, 65536}})}), 33, 33),
              FailsWith(kInvalidArgument, "limit of 2097152 tokens"));
  Layer tiny_pages = ByteLayer({{kPage, 65536}, {kSlot, 1}});
  tiny_pages.pages_per_block = 65536;
  EXPECT_THAT(store(OptionsOf(OfEachType(tiny_pages, limits::kGroups)), 32, 32),
              FailsWith(kInvalidArgument, "stand for 268435456 pages and slots"));
}

TEST_P(FaultsLimits, WhatOneWorkerHasPending) {
  Layer tiny_pages = ByteLayer({{kPage, 65536}, {kSlot, 1}});
  tiny_pages.pages_per_block = 65536;
  RawClient raw(socket(), OptionsOf({tiny_pages}));
  Must(raw.Attach());
  v1::Transfer held = raw.TransferOf(PromptKeys(2, 32), Ids(32, -1));
  raw.HoldBack(held);
  // Each has a plan of 16 MiB, so as many as an attachment may have would be far past the cap.
  std::vector<std::future<absl::StatusOr<v1::StoreResponse>>> stores(8);
  for (auto& store : stores) store = InBackground([&] { return raw.Store(held); });
  ASSERT_TRUE(BecomesPending(stores.size()));

  for (size_t more = 0; more < 256; ++more) ASSERT_EQ(Must(raw.Store(held)).shed_objects(), 32);
  EXPECT_OK(raw.Load(raw.TransferOf(PromptKeys(2, 32), Ids(32, -1))).status());
  EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 1)), 1);

  raw.Signal(held);
  for (auto& store : stores) EXPECT_EQ(Must(store.get()).skipped_objects(), 32);
  EXPECT_EQ(Must(raw.Store(raw.TransferOf(PromptKeys(2, 32), Ids(32, -1)))).skipped_objects(), 32);
}

TEST_P(FaultsLimits, WhatAllWorkersHavePending) {
  // A slot buffer of two million tokens counts once for itself, and once for each group.
  const ClientOptions options = OptionsOf(OfEachType(ByteLayer({{kPage, 1}, {kSlot, 65536}}), 7));
  const auto largest = [](RawClient& raw) {
    v1::Transfer transfer = raw.TransferOf(PromptKeys(2, 32), {});
    transfer.mutable_addresses(0)->mutable_slot_buffer();
    raw.HoldBack(transfer);
    return transfer;
  };
  std::deque<RawClient> workers;
  std::vector<v1::Transfer> held;
  for (size_t i = 0; i < 5; ++i) {
    Must(workers.emplace_back(socket(), options).Attach());
    held.push_back(largest(workers.back()));
  }
  std::vector<std::future<absl::StatusOr<v1::LoadResponse>>> loads(4);
  for (size_t i = 0; i < loads.size(); ++i)
    loads[i] = InBackground([&, i] { return workers[i].Load(held[i]); });
  ASSERT_TRUE(BecomesPending(loads.size()));

  EXPECT_THAT(workers[4].Load(held[4]),
              FailsWith(kResourceExhausted, "may name only 67108864 pages"));
  for (size_t i = 0; i < loads.size(); ++i) {
    workers[i].EntryOf(held[i]).Revoke(held[i].control().serial());
    EXPECT_THAT(loads[i].get(), FailsWith(kCancelled, "revoked"));
  }
}

TEST_P(FaultsLimits, WaitingDescriptors) {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_max < limits::kDescriptors + 1000) {
    GTEST_SKIP() << "the system's limit on open files is lower than the daemon's own";
  }
  auto channel = Must(client::DescriptorChannel::Connect(socket()));
  for (size_t i = 0; i < limits::kDescriptors; ++i) Must(channel.AddCopy(memory_.descriptor()));
  Must(channel.Flush());
  Must(channel.AddCopy(memory_.descriptor()));
  EXPECT_FALSE(channel.Flush().ok());
  EXPECT_THAT(daemon().process().errors(), testing::HasSubstr("more than 16384 descriptors"));
}

TEST_P(FaultsLimits, Attachments) {
  ASSERT_TRUE(Eventually([&] { return Holdings().workers() == 0; }));
  const auto stub = v1::Cache::NewStub(client::OpenChannel(socket()));
  v1::AttachRequest scheduler;
  scheduler.mutable_namespace_()->set_model("limits");
  scheduler.mutable_namespace_()->set_revision("1");
  scheduler.set_chunk_tokens(16);
  std::vector<grpc::ClientContext> contexts(limits::kAttachments + 1);
  std::vector<std::unique_ptr<grpc::ClientReader<v1::AttachResponse>>> streams;
  v1::AttachResponse response;
  for (grpc::ClientContext& context : contexts) {
    scheduler.set_instance(std::to_string(streams.size()));
    const bool attached = streams.emplace_back(stub->Attach(&context, scheduler))->Read(&response);
    ASSERT_EQ(attached, streams.size() <= limits::kAttachments);
  }
  EXPECT_THAT(rpc::FromGrpc(streams.back()->Finish()),
              FailsWith(kResourceExhausted, "limit of 1024 attachments"));
  for (grpc::ClientContext& context : contexts) context.TryCancel();
  ASSERT_TRUE(Eventually([&] { return Holdings().workers() == 0; }));
}

// Failure case 52.
TEST_P(FaultsLimits, ATenantAtTheLimitOfLeasesIsNamedAndOthersStillHit) {
  for (const size_t keys : {size_t{1}, limits::kKeys}) {
    ClientOptions options = OptionsOf({ByteLayer({{kPage, 1}, {kSlot, 16}})});
    options.tenant = "greedy";
    RawClient raw(socket(), options);
    Must(raw.Attach());
    const std::vector<Key> prompt = PromptKeys(2, keys);
    Must(raw.Store(raw.TransferOf(prompt, Ids(keys))));
    const size_t most = std::min(limits::kLeases, limits::kLeasedObjects / keys);
    for (size_t lease = 0; lease < most; ++lease)
      ASSERT_EQ(Must(raw.Lookup(prompt)).hit_chunks(), keys);
    EXPECT_THAT(raw.Lookup(prompt), FailsWith(kResourceExhausted, "release unused leases"));
    EXPECT_THAT(Status().warnings(), testing::Contains(testing::HasSubstr("\"greedy\" holds so")));
    EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 1)), 1);
  }
}

}  // namespace
}  // namespace kvdepot::test
