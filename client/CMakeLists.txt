halfpipe_library(client
  SOURCES client.cc connection.cc credentials.cc replicas.cc router.cc run.cc text.cc
  PUBLIC halfpipe_tensor absl::time
  PRIVATE halfpipe_content_name halfpipe_proto absl::cleanup absl::cord absl::function_ref
          absl::random_random)
