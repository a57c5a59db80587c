cmake_minimum_required(VERSION 3.24)
project(lazulite LANGUAGES CXX)

option(LAZULITE_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

add_library(lazulite_options INTERFACE)
target_include_directories(lazulite_options INTERFACE native)
target_compile_options(lazulite_options INTERFACE
  -Wall -Wextra $<$<BOOL:${LAZULITE_WERROR}>:-Werror>
  -fwrapv               # integer arrays wrap around
  -fno-strict-aliasing  # a donated buffer changes its element type
  -ffp-contract=off     # the same bits whether or not a loop is vectorized
  -fno-math-errno -fno-trapping-math)

file(GLOB core_sources CONFIGURE_DEPENDS
  native/base/*.cpp native/graph/*.cpp native/ops/*.cpp native/runtime/*.cpp native/cpu/*.cpp)
file(GLOB simd_sources CONFIGURE_DEPENDS native/cpu/simd/*.cpp)
file(GLOB python_sources CONFIGURE_DEPENDS native/python/*.cpp)

add_library(lazulite_core OBJECT ${core_sources})
target_link_libraries(lazulite_core PRIVATE lazulite_options)
# Only the kernels gain from -O3, and the rest compiles much faster without it.
set(loopless_sources ${core_sources})
list(FILTER loopless_sources EXCLUDE REGEX "native/cpu/")
set_source_files_properties(${loopless_sources} PROPERTIES COMPILE_OPTIONS -O2)

nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${python_sources})
target_compile_options(_native PRIVATE -O2)
target_link_libraries(_native PRIVATE lazulite_options lazulite_core Threads::Threads)

# The linker keeps the first copy of an inline function, so the sets must come after all other
# code, and in rising order. Otherwise a CPU could be given instructions that it lacks.
function(add_instruction_set name)
  add_library(lazulite_${name} OBJECT ${simd_sources})
  target_link_libraries(lazulite_${name} PRIVATE lazulite_options)
  target_compile_definitions(lazulite_${name} PRIVATE LAZULITE_ISA=${name})
  target_compile_options(lazulite_${name} PRIVATE -O3 ${ARGN})
  target_link_libraries(_native PRIVATE lazulite_${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  target_compile_definitions(lazulite_core PRIVATE LAZULITE_HAS_AVX2)
endif()

install(TARGETS _native LIBRARY DESTINATION lazulite)
