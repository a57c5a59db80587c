# The check links the instruction sets and the code that chooses among them. The rest of the core
# only has to be valid for the target.
target_compile_options(lazulite_core PRIVATE -fsyntax-only)

file(GLOB check_sources CONFIGURE_DEPENDS *.cpp)
add_executable(check ${check_sources} "${PROJECT_SOURCE_DIR}/native/cpu/instruction_set.cpp")
target_compile_definitions(check PRIVATE $<TARGET_PROPERTY:lazulite_core,COMPILE_DEFINITIONS>)
target_compile_options(check PRIVATE -O1)
target_link_libraries(check PRIVATE lazulite_options ${instruction_sets})
# The emulator then needs no libraries for its target.
target_link_options(check PRIVATE -static)
