# What ThreadSanitizer must be told about uninstrumented libraries. Other builds make it only on
# request, but know how to, which is what the linter needs.
add_library(kvdepot_tsan_support STATIC EXCLUDE_FROM_ALL
  tsan_abseil.cc tsan_grpc.cc tsan_suppressions.cc)
target_include_directories(kvdepot_tsan_support PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(kvdepot_tsan_support PRIVATE -O1 -fno-sanitize=thread)
target_link_libraries(kvdepot_tsan_support PRIVATE kvdepot_warnings)

if(KVDEPOT_SANITIZER STREQUAL "thread")
  target_link_options(kvdepot_tsan_support INTERFACE -rdynamic)
  target_link_libraries(kvdepot_tsan_support PRIVATE absl::status absl::synchronization)
  target_link_libraries(kvdepot_common PUBLIC
    "$<BUILD_INTERFACE:$<LINK_LIBRARY:WHOLE_ARCHIVE,kvdepot_tsan_support>>")
endif()
