# Precompiled headers. Parsing the standard library, Abseil, GoogleTest and gRPC is about half of
# what a source costs to compile. Sources must still include what they use: clang-tidy gives them
# no other header.

set(halfpipe_standard_headers
  <algorithm> <array> <atomic> <bit> <chrono> <cmath> <condition_variable> <cstring> <deque>
  <filesystem> <functional> <map> <memory> <mutex> <numeric> <optional> <random> <set> <span>
  <string> <thread> <unordered_map> <variant> <vector>
  <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h>
  <absl/container/inlined_vector.h> <absl/functional/function_ref.h> <absl/status/statusor.h>
  <absl/strings/str_cat.h> <absl/strings/str_format.h> <absl/strings/str_join.h>
  <absl/strings/str_split.h> <absl/time/time.h>)

# halfpipe_header_set(NAME [HEADERS ...] [LINK ...] [OPTIONS ...]) precompiles the standard headers
# and HEADERS. A target that uses the set must be compiled with the same OPTIONS.
function(halfpipe_header_set name)
  if(NOT HALFPIPE_PRECOMPILED_HEADERS)
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;LINK;OPTIONS")
  set(target halfpipe_${name}_headers)
  file(CONFIGURE OUTPUT ${target}.cc CONTENT "")
  add_library(${target} OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/${target}.cc)
  target_precompile_headers(${target} PRIVATE ${halfpipe_standard_headers} ${arg_HEADERS})
  target_link_libraries(${target} PRIVATE absl::statusor ${arg_LINK})
  target_compile_options(${target} PRIVATE ${arg_OPTIONS})
endfunction()

function(halfpipe_use_header_set target name)
  if(HALFPIPE_PRECOMPILED_HEADERS)
    target_precompile_headers(${target} REUSE_FROM halfpipe_${name}_headers)
  endif()
endfunction()

if(HALFPIPE_PRECOMPILED_HEADERS AND CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # Otherwise ccache would never find the same header twice.
  add_compile_options("SHELL:-Xclang -fno-pch-timestamp")
endif()
halfpipe_header_set(standard)
