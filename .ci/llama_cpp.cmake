# The tests need only the library. Its utilities would make the build much longer.
set(LLAMA_BUILD_COMMON OFF)

# The models are small, so the build takes far longer than they do. The loops that matter are in
# ggml, and written with intrinsics. Of two levels, the later one wins.
add_compile_options(-O1)
cmake_language(DEFER CALL target_compile_options llama PRIVATE -Og)
