# The flags of `./run asan`, `./run tsan` and `./run fuzz`.

set(KVDEPOT_SANITIZER "" CACHE STRING "With Clang: address (with UBSan and libFuzzer), or thread")
if(NOT KVDEPOT_SANITIZER)
  return()
endif()

# Adds the option to those of our libraries that are named.
function(kvdepot_option_for option)
  list(TRANSFORM ARGN PREPEND kvdepot_)
  list(JOIN ARGN "$<SEMICOLON>" names)
  add_compile_options("$<$<IN_LIST:$<TARGET_PROPERTY:NAME>,${names}>:${option}>")
endfunction()

# Instrumented code is slow to optimise, so only the libraries with hot loops are.
add_compile_options(-gline-tables-only -fno-omit-frame-pointer)
kvdepot_option_for(-O1 cache common harness kernels layout memory replay tier_rig tiers transfer)

if(KVDEPOT_SANITIZER STREQUAL "address")
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
  kvdepot_option_for(-O1 fuzz_targets)
  # libFuzzer steers by the coverage of these.
  kvdepot_option_for(-fsanitize=fuzzer-no-link
    common config depot kernels layout proto service tiers transfer)
  # It would spend most of its time on what their inner loops compare.
  kvdepot_option_for(-fno-sanitize-coverage=trace-cmp config kernels)
elseif(KVDEPOT_SANITIZER STREQUAL "thread")
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
else()
  message(FATAL_ERROR "KVDEPOT_SANITIZER must be address or thread")
endif()
