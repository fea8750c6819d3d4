halfpipe_library(store
  SOURCES memory/byte_size.cc memory/host_limits.cc memory/huge_pages.cc memory/memory_budget.cc
          store/charged_tensor.cc store/eviction_order.cc store/index_holes.cc store/load.cc store/names.cc
          store/live_types.cc store/resident_tensor.cc store/slab.cc store/snapshot.cc
          store/patch.cc store/locks/storage_locks.cc store/tensor_store.cc store/locks/write_queue.cc
  PUBLIC halfpipe_runtime halfpipe_plan halfpipe_content_name absl::hash absl::time
  PRIVATE absl::str_format)

halfpipe_library(programs
  SOURCES programs/named_program.cc programs/program_files.cc programs/program_loader.cc
          programs/programs.cc
  PUBLIC halfpipe_store)

find_package(PkgConfig REQUIRED)
pkg_check_modules(sqlite REQUIRED IMPORTED_TARGET sqlite3>=3.33)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash>=0.8)
halfpipe_library(durable
  SOURCES durable/backup.cc durable/catalogue.cc durable/data_directory.cc
          durable/data_directory_writing.cc durable/database.cc durable/durable_store.cc
          durable/file.cc durable/file_writers.cc durable/load_directory.cc durable/new_pieces.cc
          durable/piece.cc durable/piece_folder.cc
  PUBLIC halfpipe_store
  PRIVATE PkgConfig::sqlite PkgConfig::xxhash absl::str_format)

halfpipe_library(engine
  SOURCES engine/bound_request.cc engine/bound_stores.cc engine/call.cc engine/call_commit.cc
          engine/content_check.cc engine/engine.cc engine/pending_writes.cc engine/resident_bindings.cc
          engine/profile/call_profile.cc
          schedule/batcher.cc schedule/cohort_policy.cc schedule/compile_queue.cc
          schedule/dispatcher.cc schedule/policy.cc schedule/tasks.cc schedule/worker_pool.cc
  PUBLIC halfpipe_durable halfpipe_programs)

halfpipe_test(store
  SOURCES store/charged_tensor_test.cc store/reclaim_test.cc store/start_up_test.cc
          store/locks/storage_locks_test.cc store/tensor_store_test.cc store/locks/write_queue_test.cc
          programs/program_loader_test.cc
  DEPS halfpipe_programs)
# A program of its own, since it replaces the C library's file functions.
halfpipe_test(durable
  SOURCES durable/data_directory_test.cc durable/power_cut_test.cc
          durable/testing/simulated_disk.cc engine/durability_test.cc
  DEPS halfpipe_engine halfpipe_cpu halfpipe_runtime_testing ${CMAKE_DL_LIBS})
halfpipe_test(engine
  SOURCES engine/append_test.cc engine/call_test.cc engine/layout_test.cc engine/plan_ahead_test.cc
          engine/patch_test.cc engine/racing_writers_test.cc engine/resident_bindings_test.cc
          engine/profile/call_profile_test.cc
          schedule/batcher_test.cc schedule/cohort_policy_test.cc
          schedule/compile_queue_test.cc schedule/policy_test.cc schedule/worker_pool_test.cc
  DEPS halfpipe_engine halfpipe_cpu halfpipe_runtime_testing)

if(NOT HALFPIPE_BUILD_RPC)
  return()
endif()

find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(spdlog REQUIRED)
find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto REQUIRED)

halfpipe_generate(health_messages PROTO grpc/health/v1/health.proto ROOT ${GRPC_PROTO_DIR})
halfpipe_generate(reflection_messages PROTO grpc/reflection/v1/reflection.proto
                  ROOT ${GRPC_PROTO_DIR})
halfpipe_generate(inference_messages PROTO rpc/inference.proto ROOT ${CMAKE_CURRENT_SOURCE_DIR})

halfpipe_library(rpc
  SOURCES net/byte_counter.cc net/lingering_close.cc net/listener.cc net/receive_limiter.cc
          net/socket_address.cc net/tls_credentials.cc net/token_file.cc rpc/compute_messages.cc
          rpc/compute_service.cc rpc/exchange.cc rpc/health_service.cc rpc/inference_messages.cc
          rpc/inference_service.cc rpc/message.cc rpc/reactor.cc rpc/reflection_service.cc
          rpc/run.cc rpc/run_stream.cc rpc/server.cc telemetry/library_logs.cc telemetry/log.cc
          telemetry/metrics.cc telemetry/program_metrics.cc
  PUBLIC halfpipe_engine halfpipe_messages halfpipe_tls_files
  PRIVATE halfpipe_health_messages halfpipe_inference_messages halfpipe_reflection_messages
          gRPC::grpc++ OpenSSL::Crypto prometheus-cpp::pull spdlog::spdlog absl::str_format
  HEADER_SET grpc)
if(TARGET absl::log_initialize)
  target_link_libraries(halfpipe_rpc PRIVATE absl::log_initialize absl::log_sink_registry)
endif()

add_executable(halfpipe-server data_dir.cc main.cc program_watcher.cc)
halfpipe_use_header_set(halfpipe-server standard)
target_compile_definitions(halfpipe-server PRIVATE HALFPIPE_VERSION="${PROJECT_VERSION}")
target_link_libraries(halfpipe-server PRIVATE halfpipe_rpc halfpipe_cpu halfpipe_cuda absl::flags
                                              absl::flags_parse absl::flags_usage absl::synchronization)
