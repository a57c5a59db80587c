cmake_minimum_required(VERSION 3.24)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" version "${version_line}")
project(lazulite VERSION ${version} LANGUAGES CXX)

option(LAZULITE_WERROR "Treat warnings as errors" OFF)
option(LAZULITE_PYTHON "Build the Python module as well as the library" ON)
option(LAZULITE_NEON_CHECK "Build the check in tests/neon instead of the library" OFF)
set(LAZULITE_INSTRUCTION_SETS "avx2;avx512;neon" CACHE STRING
  "The sets to build beside the portable one, of those that the processor's family has")
set(LAZULITE_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as address,undefined")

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

# Only the kernels gain from -O3, and the rest compiles much faster without it.
set(kernel_level -O3)
set(loopless_level -O2)
if(LAZULITE_SANITIZE)
  set(kernel_level -O1)
  set(loopless_level -Og)  # half of -O1's time to compile
  target_compile_options(lazulite_options INTERFACE
    -fsanitize=${LAZULITE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  target_link_options(lazulite_options INTERFACE -fsanitize=${LAZULITE_SANITIZE})
endif()

# By default, ELF lets another library replace any exported function, which bars inlining and adds
# a jump to every call. Small ops would pay for that. Mach-O binds calls directly as it is.
if(NOT APPLE)
  set(direct_calls -fno-semantic-interposition -fno-plt)
  set(direct_binding LINKER:-Bsymbolic-functions)
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS native/cpu/*.cpp)
file(GLOB loopless_sources CONFIGURE_DEPENDS
  native/base/*.cpp native/graph/*.cpp native/ops/*.cpp native/runtime/*.cpp native/metal/*.cpp)
file(GLOB simd_sources CONFIGURE_DEPENDS native/cpu/simd/*.cpp)

add_library(lazulite_core OBJECT ${loopless_sources} ${kernel_sources})
target_link_libraries(lazulite_core PRIVATE lazulite_options)
target_compile_options(lazulite_core PRIVATE ${direct_calls})
set_target_properties(lazulite_core PROPERTIES
  CXX_VISIBILITY_PRESET default VISIBILITY_INLINES_HIDDEN ON)
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS ${kernel_level})
set_source_files_properties(${loopless_sources} PROPERTIES COMPILE_OPTIONS ${loopless_level})
include(native/metal/kernels.cmake OPTIONAL)

# The linker keeps the first copy of an inline function, so the sets must come after all other
# code, and in rising order. Otherwise a CPU could be given instructions that it lacks. For the same
# reason, the library exports nothing of theirs.
function(add_instruction_set name)
  cmake_parse_arguments(PARSE_ARGV 1 set "" "" "SOURCES;OPTIONS")
  add_library(lazulite_${name} OBJECT ${set_SOURCES})
  target_link_libraries(lazulite_${name} PRIVATE lazulite_options)
  target_compile_definitions(lazulite_${name} PRIVATE LAZULITE_ISA=${name})
  target_compile_options(lazulite_${name} PRIVATE ${kernel_level} ${set_OPTIONS})
  set(instruction_sets ${instruction_sets} lazulite_${name} PARENT_SCOPE)
endfunction()

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")  # a universal build gets the portable set alone
endif()

set(quantized_sources ${simd_sources})
list(FILTER quantized_sources INCLUDE REGEX "/quantized[^/]*$")

add_instruction_set(portable SOURCES ${simd_sources})
if(processor MATCHES "^(x86_64|AMD64|amd64)$" AND LAZULITE_INSTRUCTION_SETS MATCHES "avx")
  set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 SOURCES ${simd_sources} OPTIONS ${avx2})
  target_compile_definitions(lazulite_core PRIVATE LAZULITE_HAS_X86)
  if("avx512" IN_LIST LAZULITE_INSTRUCTION_SETS)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
    add_instruction_set(avx512 SOURCES ${simd_sources} OPTIONS ${avx512})
    add_instruction_set(avx512_vnni SOURCES ${quantized_sources} OPTIONS ${avx512} -mavx512vnni)
    add_instruction_set(avx512_bf16 SOURCES native/cpu/simd/matrices.cpp
      OPTIONS ${avx512} -mavx512bf16)
    target_compile_definitions(lazulite_core PRIVATE LAZULITE_HAS_AVX512)
  endif()
elseif(processor MATCHES "^(aarch64|arm64)$" AND "neon" IN_LIST LAZULITE_INSTRUCTION_SETS)
  add_instruction_set(neon SOURCES ${simd_sources} OPTIONS -DLAZULITE_NEON)
  if(NOT APPLE)  # Every Mac has it, and naming it would lower the compiler's baseline.
    set(dot_product -march=armv8.2-a+dotprod)
  endif()
  add_instruction_set(neon_dotprod SOURCES ${quantized_sources}
    OPTIONS -DLAZULITE_NEON -DLAZULITE_DOT_QUADS ${dot_product})
  target_compile_definitions(lazulite_core PRIVATE LAZULITE_HAS_NEON)
endif()

if(LAZULITE_NEON_CHECK)
  add_subdirectory(tests/neon)
  return()
endif()

# The Python module and every extension share this one copy of the core. Its name holds the whole
# version, so that an extension built for another release is refused when it is loaded.
find_package(Threads REQUIRED)
add_library(lazulite SHARED)
target_link_libraries(lazulite PRIVATE
  lazulite_options lazulite_core ${instruction_sets} Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(lazulite PRIVATE ${direct_binding})
set_target_properties(lazulite PROPERTIES OUTPUT_NAME lazulite-${PROJECT_VERSION})
target_compile_features(lazulite INTERFACE cxx_std_20)

# The CMake package, for `find_package(lazulite)`.
install(TARGETS lazulite EXPORT lazulite
  LIBRARY DESTINATION lazulite INCLUDES DESTINATION lazulite/include)
install(EXPORT lazulite NAMESPACE lazulite:: DESTINATION lazulite/cmake FILE lazuliteConfig.cmake)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(lazuliteConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/lazuliteConfigVersion.cmake" DESTINATION lazulite/cmake)
install(SCRIPT cmake/install_headers.cmake)
install(CODE
  "install_headers([[${PROJECT_SOURCE_DIR}/native]] [[${PROJECT_BINARY_DIR}/headers]])")

if(NOT LAZULITE_PYTHON)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB python_sources CONFIGURE_DEPENDS native/python/*.cpp)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${python_sources})
target_compile_options(_native PRIVATE ${loopless_level} ${direct_calls})
target_link_libraries(_native PRIVATE lazulite_options lazulite Threads::Threads)
set_target_properties(_native PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
install(TARGETS _native LIBRARY DESTINATION lazulite)
