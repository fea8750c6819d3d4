# Tests that go through a real server.
if(NOT HALFPIPE_BUILD_TESTS)
  return()
endif()

halfpipe_test(sdk SOURCES sdk_test.cc server_process.cc DEPS halfpipe_client)
set_source_files_properties(server_process.cc PROPERTIES COMPILE_DEFINITIONS
                            HALFPIPE_SERVER_PATH="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/halfpipe-server")
if(TARGET halfpipe-server)
  add_dependencies(sdk_test halfpipe-server)
endif()

# `python3` is looked up when the tests run. It needs requirements.txt, as scripts/test arranges.
file(GLOB python_tests CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS python_tests)
  cmake_path(GET file STEM name)
  add_test(NAME ${name} COMMAND python3 -m pytest --quiet -rs -p no:cacheprovider
                                --junitxml=${halfpipe_reports}/${name}.xml ${file})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT HALFPIPE_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endforeach()

# The Python client has no native code to sanitize. Its converter's tests need PyTorch: see .ci/run.
if(NOT HALFPIPE_SANITIZE)
  add_test(NAME python_client
           COMMAND python3 -m pytest --quiet -rs -p no:cacheprovider
                   --ignore-glob=${PROJECT_SOURCE_DIR}/client/python/tests/test_torch_*
                   --junitxml=${halfpipe_reports}/python_client.xml
                   ${PROJECT_SOURCE_DIR}/client/python/tests)
  set_tests_properties(python_client PROPERTIES
                       ENVIRONMENT HALFPIPE_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endif()
