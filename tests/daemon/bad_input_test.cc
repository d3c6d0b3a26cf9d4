// Each bad request gets a typed error that names the field. Nothing is written, and others go on.

#include <fcntl.h>
#include <sys/mman.h>

#include "common/limits.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using enum absl::StatusCode;
using Stub = v1::Cache::Stub;

template <typename Message>
struct Case {
  StatusCode code;
  std::string text;
  std::function<void(Message&)> spoil;
};

v1::Layer& LayerOf(v1::AttachRequest& request) {
  return *request.mutable_layout()->mutable_layers(3);
}
v1::Tensor& TensorOf(v1::AttachRequest& request) { return *LayerOf(request).mutable_tensors(0); }
v1::Axis& AxisOf(v1::AttachRequest& request, int axis) {
  return *TensorOf(request).mutable_axes(axis);
}
auto& BlocksOf(v1::Transfer& transfer) {
  return *transfer.mutable_addresses(0)->mutable_blocks()->mutable_values();
}

std::vector<Case<v1::AttachRequest>> BadAttachments() {
  return {
      {kOutOfRange,
       "layout.layers[3]: tensors[0]: ", [](auto& r) { TensorOf(r).set_offset(1ULL << 32); }},
      {kOutOfRange, "overrun their region", [](auto& r) { TensorOf(r).set_offset(~0ULL - 100); }},
      {kOutOfRange, "overrun their region", [](auto& r) { AxisOf(r, 1).set_size(1 << 20); }},
      {kOutOfRange, "region is 9", [](auto& r) { TensorOf(r).set_region(9); }},
      {kInvalidArgument, "axes[1].stride", [](auto& r) { AxisOf(r, 1).set_stride(1ULL << 62); }},
      {kInvalidArgument, "axes[2].size is 0", [](auto& r) { AxisOf(r, 2).set_size(0); }},
      {kInvalidArgument, "strides are in bytes", [](auto& r) { AxisOf(r, 4).set_stride(1); }},
      {kInvalidArgument, "overlap itself", [](auto& r) { AxisOf(r, 1).set_stride(0); }},
      {kInvalidArgument, "axes[3].role", [](auto& r) { AxisOf(r, 3).clear_role(); }},
      {kInvalidArgument, "used twice", [](auto& r) { AxisOf(r, 3).set_role(v1::Axis::ROLE_SLOT); }},
      {kInvalidArgument, "dtype.bytes is 0",
       [](auto& r) { LayerOf(r).mutable_dtype()->clear_bytes(); }},
      {kInvalidArgument, "tensors: 0 given", [](auto& r) { LayerOf(r).clear_tensors(); }},
      {kInvalidArgument, "window_tokens is 0", [](auto& r) { LayerOf(r).set_window_tokens(0); }},
      {kInvalidArgument, "replica_of", [](auto& r) { LayerOf(r).set_replica_of(1); }},
      {kInvalidArgument, "more than the limit",
       [](auto& r) { LayerOf(r).set_pages_per_block(~0U); }},
      {kInvalidArgument, R"("\x1b[2J\n")",
       [](auto& r) {
         LayerOf(r).set_name("\x1b[2J\n");
         LayerOf(r).mutable_dtype()->clear_name();
       }},
      {kInvalidArgument, "layout.layers: 0 given", [](auto& r) { r.mutable_layout()->Clear(); }},
      {kInvalidArgument, "layout.layers: 2004 given",
       [](auto& r) {
         for (int i = 0; i < 2000; ++i) r.mutable_layout()->add_layers();
       }},
      {kInvalidArgument, "chunk_tokens is 24", [](auto& r) { r.set_chunk_tokens(24); }},
      {kInvalidArgument, "rank is 1", [](auto& r) { r.set_rank(1); }},
      {kInvalidArgument, "namespace.revision",
       [](auto& r) { r.mutable_namespace_()->clear_revision(); }},
      {kInvalidArgument, "namespace.ranks",
       [](auto& r) { r.mutable_namespace_()->set_ranks(~0U); }},
      {kInvalidArgument, "instance is empty",
       [](auto& r) { r.mutable_namespace_()->set_ranks(2); }},
      {kInvalidArgument, "tenant has 5000 bytes",
       [](auto& r) { r.set_tenant(std::string(5000, 'x')); }},
      {kInvalidArgument, "regions[0]: set memfd", [](auto& r) { r.mutable_regions(0)->Clear(); }},
      {kInvalidArgument, "regions[0]: descriptor_index is 99",
       [](auto& r) { r.mutable_regions(0)->mutable_memfd()->set_descriptor_index(99); }},
      {kInvalidArgument, "control_block: descriptor_index",
       [](auto& r) { r.mutable_control_block()->set_descriptor_index(99); }},
      {kInvalidArgument, "pidfd_index", [](auto& r) { r.set_pidfd_index(99); }},
      {kNotFound, "descriptor_ticket",
       [](auto& r) { r.set_descriptor_ticket(std::string(16, 'x')); }},
      {kFailedPrecondition, R"(regions[0]: the daemon does not see the GPU "GPU-absent")",
       [](auto& r) { r.mutable_regions(0)->mutable_cuda_ipc()->set_gpu_uuid("GPU-absent"); }},
      {kResourceExhausted, "larger than max",
       [](auto& r) { r.set_tenant(std::string(limits::kMessageBytes, 'x')); }},
  };
}

std::vector<Case<v1::Transfer>> BadTransfers() {
  return {
      {kOutOfRange, "transfer.addresses[0]: blocks[7] is 64", [](auto& t) { BlocksOf(t)[7] = 64; }},
      {kOutOfRange, "blocks[0] is", [](auto& t) { BlocksOf(t)[0] = INT64_MAX; }},
      {kInvalidArgument, "blocks has 7 values", [](auto& t) { BlocksOf(t).RemoveLast(); }},
      {kInvalidArgument, "transfer.addresses: 0 given", [](auto& t) { t.clear_addresses(); }},
      {kInvalidArgument, "transfer.addresses[1] is empty", [](auto& t) { t.add_addresses(); }},
      {kOutOfRange, "slot_buffer: region is 5",
       [](auto& t) { t.mutable_addresses(0)->mutable_slot_buffer()->set_region(5); }},
      {kOutOfRange, "slot_buffer: 1024 bytes at offset",
       [](auto& t) { t.mutable_addresses(0)->mutable_slot_buffer()->set_offset(1ULL << 40); }},
      {kInvalidArgument, "transfer.keys has 129 bytes", [](auto& t) { *t.mutable_keys() += "x"; }},
      {kInvalidArgument, "transfer.keys is empty", [](auto& t) { t.clear_keys(); }},
      {kInvalidArgument, "up to 65536 keys",
       [](auto& t) { t.set_keys(std::string(16 * 65537UL, 'k')); }},
      {kInvalidArgument, "transfer.timeout_ms", [](auto& t) { t.set_timeout_ms(~0U); }},
      {kInvalidArgument, "transfer.control.serial", [](auto& t) { t.mutable_control(); }},
      {kOutOfRange, "transfer.control.entry is 8192",
       [](auto& t) {
         t.mutable_control()->set_serial(1);
         t.mutable_control()->set_entry(8192);
       }},
      {kCancelled, "revoked", [](auto& t) { t.mutable_control()->set_serial(1); }},
      {kInvalidArgument, "transfer.attachment has 0 bytes", [](auto& t) { t.clear_attachment(); }},
      {kNotFound, "attachment is unknown", [](auto& t) { t.set_attachment(std::string(16, 'x')); }},
  };
}

class FaultsBadInput : public DaemonTest {
 protected:
  void SetUp() override {
    DaemonTest::SetUp();
    if (IsSkipped()) return;
    StartDaemon();
    bystander_ = std::make_unique<Worker>(NewWorker());
    bystander_->Store(keys_);
    worker_ = std::make_unique<Worker>(backend(), kSmallModel, 64);
    raw_ = std::make_unique<RawClient>(socket(), worker_->kv().Options());
  }

  void TearDown() override {
    if (raw_) {
      EXPECT_OK(worker_->VerifyUntouched());
      EXPECT_EQ(bystander_->Restore(keys_), keys_.size());
      EXPECT_EQ(Holdings().objects(), keys_.size());
      EXPECT_THAT(daemon().process().errors(), testing::Not(testing::HasSubstr("\x1b")));
    }
    raw_.reset();
    bystander_.reset();
    DaemonTest::TearDown();
  }

  const std::vector<Key> keys_ = PromptKeys(1, 8);
  std::unique_ptr<Worker> bystander_;
  std::unique_ptr<Worker> worker_;
  std::unique_ptr<RawClient> raw_;
};
ON_BOTH_BACK_ENDS(FaultsBadInput);

TEST_P(FaultsBadInput, ABadAttachmentIsRefusedByField) {
  for (const auto& bad : BadAttachments()) {
    EXPECT_THAT(raw_->Attach([&](auto& request, auto&) { bad.spoil(request); }),
                FailsWith(bad.code, bad.text));
  }
  EXPECT_OK(raw_->Attach().status());
}

TEST_P(FaultsBadInput, ABadHandleIsRefusedByField) {
  if (backend() == Backend::kCuda) {
    for (const size_t bytes : {3, 64}) {
      const auto spoil = [&](auto& request, auto&) {
        request.mutable_regions(0)->mutable_cuda_ipc()->set_handle(std::string(bytes, 'x'));
      };
      EXPECT_THAT(raw_->Attach(spoil), FailsWith(kInvalidArgument, "regions[0]: cuda_ipc.handle"));
    }
  }
  for (const int fd :
       {open("/dev/null", O_RDWR | O_CLOEXEC), memfd_create("unsealable", MFD_CLOEXEC)}) {
    const auto spoil = [&](auto& request, auto& channel) {
      request.mutable_regions(0)->mutable_memfd()->set_descriptor_index(
          Must(channel.Add(UniqueFd(fd))));
    };
    EXPECT_THAT(raw_->Attach(spoil), FailsWith(kInvalidArgument, "MFD_ALLOW_SEALING"));
  }
}

TEST_P(FaultsBadInput, ABadTransferIsRefusedByField) {
  Must(raw_->Attach());
  for (const auto& bad : BadTransfers()) {
    v1::Transfer load = raw_->TransferOf(keys_, Range(0, 8));
    v1::Transfer store = raw_->TransferOf(PromptKeys(2, 8), Range(0, 8));
    bad.spoil(load);
    bad.spoil(store);
    EXPECT_THAT(raw_->Load(load), FailsWith(bad.code, bad.text));
    EXPECT_THAT(raw_->Store(store), FailsWith(bad.code, bad.text));
  }
  EXPECT_THAT(raw_->Load(raw_->TransferOf(keys_, {0, 1, 2, 3, 4, 5, 2, 7})),
              FailsWith(kInvalidArgument, "chunk 6 goes to a place that the load already writes"));

  v1::StoreRequest orphan;
  *orphan.mutable_transfer() = raw_->TransferOf(PromptKeys(2, 1), {0});
  orphan.set_first_chunk(3);
  EXPECT_THAT(raw_->Call(&Stub::Store, orphan), FailsWith(kInvalidArgument, "parent_key"));
}

TEST_P(FaultsBadInput, AnUnknownLeaseOrAnotherInstancesIsRefused) {
  Must(raw_->Attach());
  const Hit theirs = bystander_->client().Lookup(keys_).get();
  for (const uint64_t lease : {uint64_t{12345}, theirs.lease}) {
    EXPECT_THAT(raw_->Load(raw_->TransferOf(keys_, Range(0, 8)), lease),
                FailsWith(kNotFound, "lease"));
    EXPECT_THAT(raw_->Release(lease), FailsWith(kNotFound, "lease"));
  }
  EXPECT_EQ(Holdings().leases(), 1);
}

TEST_P(FaultsBadInput, AnEmptyTransferSucceedsAndEndsItsLeaseButOnePastItsKeysFails) {
  Client& client = bystander_->client();
  EXPECT_OK(client.Load({.lease = client.Lookup(keys_).get().lease}).Wait().status);
  EXPECT_TRUE(Eventually([&] { return Holdings().leases() == 0; }));
  EXPECT_OK(client.Store({.keys = keys_, .first_chunk = 8}).Wait().status);
  EXPECT_THAT(client.Store({.keys = keys_, .first_chunk = 9}).Wait().status,
              FailsWith(kInvalidArgument, "first_chunk is 9"));
}

TEST_P(FaultsBadInput, TheLibraryReportsBadOptionsAtOnce) {
  ClientOptions options = worker_->kv().Options();
  options.socket = socket();
  options.name_space.revision = "";
  EXPECT_THAT(Must(Client::Create(options))->WaitUntilAttached(std::chrono::hours(1)),
              FailsWith(kInvalidArgument, "namespace.revision"));

  std::vector<std::byte> unshared(1 << 20);
  options.layout->layers[2].tensors[0].data = unshared.data();
  EXPECT_THAT(Client::Create(options), FailsWith(kInvalidArgument, "layout"));

  options.lookup_timeout = {};
  EXPECT_THAT(Client::Create(options), FailsWith(kInvalidArgument, "lookup_timeout"));
}

}  // namespace
}  // namespace kvdepot::test
