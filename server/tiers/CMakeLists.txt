kvdepot_library(tiers
  SOURCES cipher.cc encrypted_tier.cc meter.cc note_files.cc parts.cc record_format.cc tier.cc
          cluster/address.cc cluster/cluster_tier.cc cluster/connection.cc cluster/format.cc
          cluster/notes.cc cluster/pipeline.cc cluster/probe.cc cluster/router.cc
          cluster/servers.cc cluster/session.cc cluster/sweep.cc cluster/tls.cc cluster/tokens.cc
          disk/catalog.cc disk/disk_set.cc disk/disk_tier.cc disk/files.cc disk/folder.cc
          disk/format.cc disk/index_file.cc disk/lane.cc disk/open.cc disk/record_stream.cc
          disk/resize.cc disk/sweep.cc disk/thread_queue.cc disk/tokens.cc disk/uring_queue.cc
          disk/writer.cc
          helper/helper_tier.cc helper/link.cc helper/packs.cc helper/records.cc
          helper/shared_state.cc helper/store.cc
  LINKS kvdepot_helper_proto kvdepot_memory absl::flat_hash_map absl::flat_hash_set
        absl::node_hash_map OpenSSL::SSL PkgConfig::hiredis PkgConfig::uring PkgConfig::xxhash)

# Only some builds of xxHash can choose their instructions at run time.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::xxhash)
check_symbol_exists(XXH3_64bits_update_dispatch xxh_x86dispatch.h KVDEPOT_XXH_DISPATCH)
if(KVDEPOT_XXH_DISPATCH)
  target_compile_definitions(kvdepot_tiers PRIVATE KVDEPOT_XXH_DISPATCH)
endif()
