# A project of someone else's, which knows kvdepot only as an installed package.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(kvdepot 0.1 REQUIRED)
add_executable(worker ../../../examples/round_trip.cc)
target_link_libraries(worker PRIVATE kvdepot::client "$<LINK_LIBRARY:WHOLE_ARCHIVE,kvdepot::kernels>")
