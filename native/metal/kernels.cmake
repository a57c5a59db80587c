# The kernels are compiled on the user's Mac, so the library carries their text.
file(GLOB kernel_files CONFIGURE_DEPENDS
  ${CMAKE_CURRENT_LIST_DIR}/kernels/*.h ${CMAKE_CURRENT_LIST_DIR}/kernels/*.metal
  ${PROJECT_SOURCE_DIR}/native/quant/*.h)
list(FILTER kernel_files EXCLUDE REGEX "/quant/formats\\.h$")  # the host's table of the decoders
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel_files})

set(kernel_rows "")
foreach(path IN LISTS kernel_files)
  get_filename_component(name ${path} NAME)
  file(READ ${path} text)
  string(APPEND kernel_rows "{\"${name}\", R\"metal(${text})metal\"},\n")
endforeach()
file(CONFIGURE OUTPUT generated/kernel_files.inc CONTENT "@kernel_rows@" @ONLY)
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/library.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/generated)
