halfpipe_library(client
  SOURCES address.cc client.cc connection.cc credentials.cc replicas.cc router.cc run.cc text.cc
  PUBLIC halfpipe_tensor absl::time
  PRIVATE halfpipe_content_name halfpipe_proto halfpipe_tls_files absl::cleanup absl::cord
          absl::function_ref absl::random_random absl::str_format
  HEADER_SET grpc)

add_executable(halfpipe cli/commands.cc cli/files.cc cli/listing.cc cli/main.cc cli/print.cc
                        cli/profile.cc cli/signals.cc)
halfpipe_use_header_set(halfpipe standard)
set_source_files_properties(cli/main.cc PROPERTIES
                            COMPILE_DEFINITIONS HALFPIPE_VERSION="${PROJECT_VERSION}")
target_link_libraries(halfpipe PRIVATE halfpipe_client absl::flags absl::flags_parse absl::str_format
                                       OpenSSL::Crypto)

halfpipe_test(address SOURCES address_test.cc DEPS halfpipe_client)
