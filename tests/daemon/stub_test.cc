// What a client can do with gRPC and the generated stub alone.

#include <grpcpp/grpcpp.h>

#include "common/cuda.h"
#include "kvdepot/v1/cache.grpc.pb.h"
#include "tests/support/daemon_test.h"

namespace kvdepot::test {
namespace {

constexpr size_t kStubBlocks = 8;
constexpr size_t kBlockBytes = 16 * 128 * 2;

v1::AttachRequest AttachRequestFor(void* memory) {
  cudaIpcMemHandle_t handle{};
  EXPECT_EQ(cudaIpcGetMemHandle(&handle, memory), cudaSuccess);

  v1::AttachRequest request;
  request.mutable_namespace_()->set_model("stub");
  request.mutable_namespace_()->set_revision("1");
  v1::CudaIpcRegion& region = *request.add_regions()->mutable_cuda_ipc();
  region.set_gpu_uuid(Must(cuda::UuidOf(0)));
  region.set_handle(&handle, sizeof handle);

  v1::Layer& layer = *request.mutable_layout()->add_layers();
  layer.set_name("only");
  layer.mutable_dtype()->set_name("bfloat16");
  layer.mutable_dtype()->set_bytes(2);
  v1::Tensor& tensor = *layer.add_tensors();
  for (const auto& [role, size, stride] :
       {std::tuple(v1::Axis::ROLE_PAGE, kStubBlocks, kBlockBytes),
        {v1::Axis::ROLE_SLOT, 16, 256},
        {v1::Axis::ROLE_CHANNEL, 128, 2}}) {
    v1::Axis& axis = *tensor.add_axes();
    axis.set_role(role);
    axis.set_size(size);
    axis.set_stride(stride);
  }
  return request;
}

void Fill(v1::Transfer& transfer, const std::string& attachment, const std::string& keys,
          const Ids& blocks) {
  transfer.set_attachment(attachment);
  transfer.set_keys(keys);
  transfer.add_addresses()->mutable_blocks()->mutable_values()->Add(blocks.begin(), blocks.end());
}

class ClientStubAlone : public DaemonTest {};
ON_A_GPU(ClientStubAlone);

TEST_P(ClientStubAlone, MakesARoundTrip) {
  StartDaemon();
  const auto memory = Must(harness::AllocateOnGpu(kStubBlocks * kBlockBytes));
  std::vector<std::byte> expected(kStubBlocks * kBlockBytes);
  harness::FillWithNoise(expected, 1);
  Must(memory->Write(0, expected));

  const auto stub = v1::Cache::NewStub(
      grpc::CreateChannel("unix:" + socket(), grpc::InsecureChannelCredentials()));
  std::array<grpc::ClientContext, 5> contexts;
  const auto stream = stub->Attach(&contexts[0], AttachRequestFor(memory->bytes().data()));
  v1::AttachResponse attached;
  ASSERT_TRUE(stream->Read(&attached)) << stream->Finish().error_message();
  const std::string keys = std::string(16, 'a') + std::string(16, 'b');

  v1::StoreRequest store;
  v1::StoreResponse stored;
  Fill(*store.mutable_transfer(), attached.attachment(), keys, {1, 2});
  ASSERT_TRUE(stub->Store(&contexts[1], store, &stored).ok());

  v1::LookupRequest lookup;
  v1::LookupResponse hit;
  lookup.set_attachment(attached.attachment());
  lookup.set_keys(keys + std::string(16, 'c'));
  ASSERT_TRUE(stub->Lookup(&contexts[2], lookup, &hit).ok());
  ASSERT_EQ(hit.hit_chunks(), 2);

  v1::LoadRequest load;
  v1::LoadResponse loaded;
  Fill(*load.mutable_transfer(), attached.attachment(), keys, {7, 4});
  load.set_lease(hit.lease());
  ASSERT_TRUE(stub->Load(&contexts[3], load, &loaded).ok());
  ASSERT_FALSE(loaded.has_failure());

  std::copy_n(&expected[1 * kBlockBytes], kBlockBytes, &expected[7 * kBlockBytes]);
  std::copy_n(&expected[2 * kBlockBytes], kBlockBytes, &expected[4 * kBlockBytes]);
  std::vector<std::byte> actual(expected.size());
  Must(memory->Read(0, actual));
  EXPECT_TRUE(actual == expected);

  v1::DetachRequest detach;
  v1::DetachResponse detached;
  detach.set_attachment(attached.attachment());
  EXPECT_TRUE(stub->Detach(&contexts[4], detach, &detached).ok());
  EXPECT_EQ(Holdings().mapped_bytes(), 0);
  EXPECT_TRUE(stream->Finish().ok());
}

}  // namespace
}  // namespace kvdepot::test
