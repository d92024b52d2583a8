cmake_minimum_required(VERSION 3.24)
project(monokernel LANGUAGES CXX)

option(MONOKERNEL_MODULE "Build the Python module" ON)
option(MONOKERNEL_TESTS "Build the C++ stage tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# The kernel fuses a multiply and an add only where it says so: see csrc/kernel/quad.h.
add_library(kernel_headers INTERFACE)
target_include_directories(kernel_headers INTERFACE csrc)
target_compile_options(kernel_headers INTERFACE
  -ffp-contract=off -fopenmp-simd -fno-math-errno -fno-trapping-math -fno-strict-aliasing -Wall -Wno-parentheses -Wno-psabi)

add_library(packer STATIC csrc/host/pack.cpp csrc/host/quantise.cpp)
target_link_libraries(packer PUBLIC kernel_headers Threads::Threads)

# The CPU kernel is built once for each instruction set. csrc/host/cpu_run.cpp chooses at run time.
function(add_cpu_target name vector_bytes)
  add_library(cpu_${name} OBJECT csrc/platform/cpu/entry.cpp)
  target_link_libraries(cpu_${name} PRIVATE kernel_headers)
  target_compile_definitions(cpu_${name} PRIVATE MK_TARGET=${name} MK_VECTOR_BYTES=${vector_bytes})
  target_compile_options(cpu_${name} PRIVATE ${ARGN})
  target_sources(cpu_kernel PRIVATE $<TARGET_OBJECTS:cpu_${name}>)
endfunction()

if(MONOKERNEL_MODULE)
  add_library(cpu_kernel STATIC csrc/host/cpu_run.cpp)
  target_link_libraries(cpu_kernel PUBLIC kernel_headers Threads::Threads)
  find_package(OpenMP)
  target_link_libraries(cpu_kernel PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  add_cpu_target(baseline 16)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_cpu_target(avx2 32 -mavx2 -mfma -mtune=haswell)
    add_cpu_target(avx512 64 -mavx512bw -mavx512vl -mfma -mtune=skylake-avx512)
    add_cpu_target(avx512_bf16 64 -mavx512bw -mavx512vl -mavx512bf16 -mfma -mtune=skylake-avx512)
  endif()

  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_core NO_EXTRAS csrc/module.cpp csrc/module_records.cpp csrc/module_weights.cpp)
  target_compile_options(_core PRIVATE -O1)
  target_link_libraries(_core PRIVATE packer cpu_kernel)
endif()

if(MONOKERNEL_TESTS)
  enable_testing()
  add_subdirectory(tests/kernel)
endif()
