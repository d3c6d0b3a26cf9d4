# Languages, warnings and where programs land. Sets KVDEPOT_HAS_CUDA.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Most of a file's compile time, and nearly all of clang-tidy's, goes to the libraries' headers. So a
# target's files are compiled eight at a time, and their private names must differ. For an editor that
# wants a command for each file, configure another folder with -DCMAKE_UNITY_BUILD=OFF.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()

# In dist/, the programs find the libraries, and the libraries each other, in ../lib. Only the old
# RPATH tag reaches that far.
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")
add_link_options(LINKER:--disable-new-dtags LINKER:--as-needed)

# If a project asks for CMake 3.25, Debian 12's 3.25.1 fails on a toolkit without nvToolsExt, which
# CUDA 12.9 removed.
set(CMAKE_MINIMUM_REQUIRED_VERSION 3.24)

set(KVDEPOT_HAS_CUDA ${KVDEPOT_CUDA})
if(KVDEPOT_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit QUIET)
  set(KVDEPOT_HAS_CUDA ON)
  if(NOT CUDAToolkit_FOUND OR CUDAToolkit_VERSION VERSION_LESS 12.8)
    set(KVDEPOT_HAS_CUDA OFF)
    message(WARNING "This build cannot use a GPU, since it needs the CUDA Toolkit 12.8 or later "
      "(found: \"${CUDAToolkit_VERSION}\"). Set CUDAToolkit_ROOT to one, or run ./run with "
      "KVDEPOT_CUDA=ON to fetch one. KVDEPOT_CUDA=OFF silences this.")
  endif()
endif()
if(KVDEPOT_HAS_CUDA)
  find_package(CUDAToolkit 12.8 REQUIRED)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    # Machine code for Ampere and Ada, Hopper, and both kinds of Blackwell. PTX for all else.
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90 100-real 120-real)
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake learnt it in 3.25.2.
  set(CMAKE_CUDA_EXTENSIONS OFF)
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

add_library(kvdepot_warnings INTERFACE)
target_compile_options(kvdepot_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>"
  # The stable_sort of libstdc++ 12 calls a function that it has deprecated, which Clang reports.
  "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wthread-safety;-Wno-deprecated-declarations>"
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  # The first has false alarms. Newer libraries deprecate calls for which Debian 12 has no successor.
  target_compile_options(kvdepot_warnings INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-reference;-Wno-deprecated-declarations>")
endif()
if(KVDEPOT_WERROR)
  target_compile_options(kvdepot_warnings INTERFACE
    $<$<COMPILE_LANGUAGE:CXX>:-Werror> $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
endif()
