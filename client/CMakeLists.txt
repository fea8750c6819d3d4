halfpipe_library(client
  SOURCES address.cc client.cc connection.cc credentials.cc replicas.cc router.cc run.cc text.cc
  PUBLIC halfpipe_tensor absl::time
  PRIVATE halfpipe_content_name halfpipe_proto halfpipe_tls_files absl::cleanup absl::cord
          absl::function_ref absl::random_random absl::str_format
  HEADER_SET grpc)

# A project that fetches the SDK needs neither the CLI nor its CSV library.
if(PROJECT_IS_TOP_LEVEL OR HALFPIPE_BUILD_SERVER)
  add_subdirectory(cli)
endif()

halfpipe_test(address SOURCES address_test.cc DEPS halfpipe_client)
