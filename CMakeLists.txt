cmake_minimum_required(VERSION 3.24)
project(lazulite LANGUAGES CXX)

option(LAZULITE_WERROR "Treat warnings as errors" OFF)
option(LAZULITE_NEON_CHECK "Build the check in tests/neon instead of the Python module" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(lazulite_options INTERFACE)
target_include_directories(lazulite_options INTERFACE native)
target_compile_options(lazulite_options INTERFACE
  -Wall -Wextra $<$<BOOL:${LAZULITE_WERROR}>:-Werror>
  $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed>  # not every dtype vectorizes
  -fwrapv               # integer arrays wrap around
  -fno-strict-aliasing  # a donated buffer changes its element type
  -ffp-contract=off     # the same bits whether or not a loop is vectorized
  -fno-math-errno -fno-trapping-math)

file(GLOB core_sources CONFIGURE_DEPENDS
  native/base/*.cpp native/graph/*.cpp native/ops/*.cpp native/runtime/*.cpp native/cpu/*.cpp)
file(GLOB simd_sources CONFIGURE_DEPENDS native/cpu/simd/*.cpp)

add_library(lazulite_core OBJECT ${core_sources})
target_link_libraries(lazulite_core PRIVATE lazulite_options)
# Only the kernels gain from -O3, and the rest compiles much faster without it.
set(loopless_sources ${core_sources})
list(FILTER loopless_sources EXCLUDE REGEX "native/cpu/")
set_source_files_properties(${loopless_sources} PROPERTIES COMPILE_OPTIONS -O2)

# The linker keeps the first copy of an inline function, so the sets must come after all other
# code, and in rising order. Otherwise a CPU could be given instructions that it lacks.
function(add_instruction_set name)
  cmake_parse_arguments(PARSE_ARGV 1 set "" "" "SOURCES;OPTIONS")
  add_library(lazulite_${name} OBJECT ${set_SOURCES})
  target_link_libraries(lazulite_${name} PRIVATE lazulite_options)
  target_compile_definitions(lazulite_${name} PRIVATE LAZULITE_ISA=${name})
  target_compile_options(lazulite_${name} PRIVATE -O3 ${set_OPTIONS})
  set(instruction_sets ${instruction_sets} lazulite_${name} PARENT_SCOPE)
endfunction()

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")  # a universal build gets the portable set alone
endif()

set(quantized_sources ${simd_sources})
list(FILTER quantized_sources INCLUDE REGEX "/quantized[^/]*$")

add_instruction_set(portable SOURCES ${simd_sources})
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_instruction_set(avx2 SOURCES ${simd_sources} OPTIONS ${avx2})
  add_instruction_set(avx512 SOURCES ${simd_sources} OPTIONS ${avx512})
  add_instruction_set(avx512_vnni SOURCES ${quantized_sources} OPTIONS ${avx512} -mavx512vnni)
  add_instruction_set(avx512_bf16 SOURCES native/cpu/simd/matrices.cpp
    OPTIONS ${avx512} -mavx512bf16)
  target_compile_definitions(lazulite_core PRIVATE LAZULITE_HAS_X86)
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon SOURCES ${simd_sources} OPTIONS -DLAZULITE_NEON)
  add_instruction_set(neon_dotprod SOURCES ${quantized_sources}
    OPTIONS -DLAZULITE_NEON -DLAZULITE_DOT_QUADS -march=armv8.2-a+dotprod)
  target_compile_definitions(lazulite_core PRIVATE LAZULITE_HAS_NEON)
endif()

if(LAZULITE_NEON_CHECK)
  add_subdirectory(tests/neon)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB python_sources CONFIGURE_DEPENDS native/python/*.cpp)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${python_sources})
target_compile_options(_native PRIVATE -O2)
target_link_libraries(_native
  PRIVATE lazulite_options lazulite_core Threads::Threads ${instruction_sets})

install(TARGETS _native LIBRARY DESTINATION lazulite)
