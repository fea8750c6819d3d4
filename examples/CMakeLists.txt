add_executable(gradients gradients.cc)
target_link_libraries(gradients PRIVATE halfpipe_client absl::flags absl::flags_parse absl::strings)
