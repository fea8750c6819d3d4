find_package(nlohmann_json 3.11 REQUIRED)
find_path(csv_INCLUDE_DIR csv.h REQUIRED)
find_library(csv_LIBRARY csv REQUIRED)

halfpipe_library(text_files
  SOURCES text/csv_doubts.cc text/csv_layout.cc text/csv_reader.cc text/elements.cc
          text/json_reader.cc text/number.cc text/reader.cc text/writer.cc
  PUBLIC halfpipe_tensor absl::function_ref
  PRIVATE ${csv_LIBRARY} nlohmann_json::nlohmann_json)
target_include_directories(halfpipe_text_files SYSTEM PRIVATE ${csv_INCLUDE_DIR})

add_executable(halfpipe commands.cc inputs.cc listing.cc main.cc outputs.cc print.cc profile.cc
                        signals.cc)
halfpipe_use_header_set(halfpipe standard)
set_source_files_properties(main.cc PROPERTIES
                            COMPILE_DEFINITIONS HALFPIPE_VERSION="${PROJECT_VERSION}")
target_link_libraries(halfpipe PRIVATE halfpipe_client halfpipe_text_files absl::flags
                                       absl::flags_parse absl::str_format OpenSSL::Crypto)

halfpipe_test(text_files SOURCES text/reader_test.cc text/writer_test.cc DEPS halfpipe_text_files)
