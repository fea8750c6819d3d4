# GLOBAL, since the server and programs that embed the SDK link these targets too.
find_package(Protobuf CONFIG QUIET GLOBAL)
if(NOT Protobuf_FOUND)
  # Debian ships no package configuration for Protocol Buffers.
  find_package(Protobuf MODULE REQUIRED GLOBAL)
endif()
find_package(gRPC CONFIG REQUIRED GLOBAL)
halfpipe_header_set(grpc
  HEADERS <google/protobuf/descriptor.h> <google/protobuf/map_field_inl.h>
          <google/protobuf/message.h> <grpcpp/generic/async_generic_service.h>
          <grpcpp/generic/generic_stub.h> <grpcpp/grpcpp.h>
  LINK gRPC::grpc++ protobuf::libprotobuf)

# halfpipe_generate(NAME PROTO path/x.proto ROOT folder [SERVICE] [PUBLIC ...]) defines
# halfpipe_NAME: the messages of ROOT/path/x.proto as "path/x.pb.h", or with SERVICE its gRPC stubs
# as "path/x.grpc.pb.h". Stubs name their messages' target after PUBLIC.
function(halfpipe_generate name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "SERVICE" "PROTO;ROOT" "PUBLIC")
  set(out ${PROJECT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${out})
  cmake_path(REMOVE_EXTENSION arg_PROTO LAST_ONLY OUTPUT_VARIABLE stem)
  if(arg_SERVICE)
    set(stem ${out}/${stem}.grpc.pb)
    set(flags --grpc_out=${out} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
    set(runtime gRPC::grpc++ HEADER_SET grpc)
  else()
    set(stem ${out}/${stem}.pb)
    set(flags --cpp_out=${out})
    set(runtime protobuf::libprotobuf)
  endif()
  add_custom_command(
    OUTPUT ${stem}.h ${stem}.cc
    COMMAND protobuf::protoc -I${arg_ROOT} ${flags} ${arg_ROOT}/${arg_PROTO}
    DEPENDS ${arg_ROOT}/${arg_PROTO}
    VERBATIM)
  halfpipe_library(${name} SOURCES ${stem}.h ${stem}.cc PUBLIC ${arg_PUBLIC} ${runtime})
  target_include_directories(halfpipe_${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)
  set_source_files_properties(${stem}.cc PROPERTIES COMPILE_OPTIONS -w)
  if(HALFPIPE_SANITIZE MATCHES "undefined" AND NOT HALFPIPE_SANITIZE MATCHES "fuzzer")
    # Optimizing generated code, and checking it for undefined behaviour, takes minutes and would
    # find only protoc's faults.
    set_source_files_properties(${stem}.cc PROPERTIES COMPILE_OPTIONS "-w;-O0;-fno-sanitize=undefined"
                                SKIP_PRECOMPILE_HEADERS ON)
  endif()
endfunction()

# Messages, and their conversion to and from tensors. Needs no gRPC.
halfpipe_generate(messages PROTO halfpipe/v1/compute.proto ROOT ${CMAKE_CURRENT_SOURCE_DIR}
                  PUBLIC halfpipe_tensor absl::function_ref absl::statusor absl::strings absl::time)
target_sources(halfpipe_messages PRIVATE convert.cc)

halfpipe_generate(proto SERVICE PROTO halfpipe/v1/compute.proto ROOT ${CMAKE_CURRENT_SOURCE_DIR}
                  PUBLIC halfpipe_messages)

find_package(OpenSSL REQUIRED COMPONENTS SSL GLOBAL)
halfpipe_library(tls_files
  SOURCES text_file.cc tls_files.cc
  PUBLIC absl::statusor
  PRIVATE OpenSSL::SSL absl::strings)

halfpipe_test(trailers SOURCES rpc_test.cc DEPS halfpipe_proto absl::cord)
# gRPC adds -pthread, with which the tests' precompiled headers were not built.
set_source_files_properties(rpc_test.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
halfpipe_test(tls_files SOURCES tls_files_test.cc DEPS halfpipe_tls_files)
halfpipe_test(proto SOURCES convert_test.cc DEPS halfpipe_messages halfpipe_content_name)
