# The libFuzzer programs, which scripts/fuzz runs. Without the `fuzz` preset they are only listed
# among the compile commands, for clang-tidy.

add_custom_target(fuzzers)

# halfpipe_fuzzer(NAME FOLDER DEPENDENCY...) defines NAME_fuzzer from FOLDER/NAME_fuzzer.cc.
function(halfpipe_fuzzer name folder)
  set(target ${name}_fuzzer)
  if(HALFPIPE_SANITIZE MATCHES "fuzzer")
    add_executable(${target} ${folder}/${target}.cc)
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${target} OBJECT EXCLUDE_FROM_ALL ${folder}/${target}.cc)
  endif()
  target_link_libraries(${target} PRIVATE ${ARGN})
  add_dependencies(fuzzers ${target})
endfunction()

halfpipe_fuzzer(compile kernels/compiler/planner halfpipe_plan halfpipe_language_testing)
halfpipe_fuzzer(npy kernels/tensor/file halfpipe_tensor)
halfpipe_fuzzer(npz kernels/tensor/file halfpipe_tensor)
halfpipe_fuzzer(safetensors kernels/tensor/file halfpipe_tensor)
halfpipe_fuzzer(text client/cli/text halfpipe_text_files)
halfpipe_fuzzer(directory server/durable halfpipe_durable)
halfpipe_fuzzer(decode proto halfpipe_messages)
