# Shortens the build of llama-cpp-python for the tests. The kernels are all in ggml, which this leaves
# alone, so the numbers are those of an ordinary build. Benchmarks use an ordinary build.

# The bindings ask for this library, and never load it.
set(LLAMA_BUILD_COMMON OFF)

function(optimize_less)
  target_compile_options(llama PRIVATE -O0)
  target_precompile_headers(llama PRIVATE <algorithm> <functional> <map> <memory> <set> <sstream>
    <string> <unordered_map> <vector>)
  # These loop over a vocabulary, a text or an attention mask.
  set_source_files_properties(src/llama-kv-cache.cpp src/llama-vocab.cpp src/unicode.cpp
    TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
endfunction()
cmake_language(DEFER CALL optimize_less)
