add_library(kvdepot_fuzz_targets OBJECT
  checked_worker.cc
  codec_target.cc
  descriptors_target.cc
  disk_target.cc
  memory_model.cc
  pool_target.cc
  request_targets.cc
  settings_target.cc
  trace_target.cc
  value_target.cc)
target_link_libraries(kvdepot_fuzz_targets
  PUBLIC kvdepot_service kvdepot_tier_rig PRIVATE kvdepot_warnings)
if(NOT KVDEPOT_SANITIZER)
  target_compile_options(kvdepot_fuzz_targets PRIVATE -O0)
endif()

# Settings name files, so settings_target.cc has stand-ins for the two functions that read them.
set(takes_string ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE)
set(read_file _ZN7kvdepot13ReadSmallFile${takes_string})
set(read_secret _ZN7kvdepot14ReadSecretFile${takes_string})
target_compile_definitions(kvdepot_fuzz_targets
  PRIVATE KVDEPOT_READ_FILE="${read_file}" KVDEPOT_READ_SECRET="${read_secret}")
target_link_options(kvdepot_fuzz_targets INTERFACE LINKER:--wrap=${read_file},--wrap=${read_secret})

# Every build runs the seeds, which keeps the targets working between runs of the fuzzer.
add_executable(kvdepot-fuzz-seeds seeds_main.cc)
target_link_libraries(kvdepot-fuzz-seeds PRIVATE kvdepot_fuzz_targets kvdepot_warnings)
add_test(NAME Fuzz.seeds COMMAND kvdepot-fuzz-seeds)
set_tests_properties(Fuzz.seeds PROPERTIES LABELS fuzz TIMEOUT 300)

# Links only in the asan preset. The others know how to compile it, which is what the linter needs.
add_executable(kvdepot-fuzz EXCLUDE_FROM_ALL libfuzzer.cc mutator.cc)
target_link_libraries(kvdepot-fuzz PRIVATE kvdepot_fuzz_targets kvdepot_warnings)
target_link_options(kvdepot-fuzz PRIVATE -fsanitize=fuzzer)
