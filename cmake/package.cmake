# What other projects get: the Halfpipe:: targets, the installed files and the packages.

# Half and BFloat16 are one header that needs no library.
add_library(halfpipe_half INTERFACE)
target_include_directories(halfpipe_half
                           INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/kernels/tensor/include>)
target_compile_features(halfpipe_half INTERFACE cxx_std_20)

# In link order. SIMD stands apart, so that the SDK's users need no Highway.
set(sdk_libraries halfpipe_tensor)
set(simd_libraries)
set(headers kernels/tensor/include/)
if(HALFPIPE_BUILD_RPC)
  list(PREPEND sdk_libraries halfpipe_client halfpipe_proto halfpipe_messages halfpipe_tls_files
       halfpipe_content_name)
  list(APPEND headers client/include/)
endif()
if(HALFPIPE_BUILD_SERVER)
  list(APPEND simd_libraries halfpipe_simd halfpipe_ops)
  list(APPEND headers kernels/simd/include/)
endif()
foreach(library IN LISTS sdk_libraries simd_libraries ITEMS halfpipe_half)
  string(REPLACE halfpipe_ "" name ${library})
  add_library(Halfpipe::${name} ALIAS ${library})
  set_target_properties(${library} PROPERTIES EXPORT_NAME ${name})
endforeach()

if(NOT PROJECT_IS_TOP_LEVEL OR NOT HALFPIPE_BUILD_RPC)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Halfpipe)

install(TARGETS halfpipe COMPONENT programs)
if(TARGET halfpipe-server)
  install(TARGETS halfpipe-server COMPONENT programs)
endif()
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/halfpipe RENAME copyright
        COMPONENT programs)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME dev)
install(DIRECTORY ${headers} TYPE INCLUDE)
install(DIRECTORY proto/halfpipe TYPE INCLUDE)
install(TARGETS ${sdk_libraries} halfpipe_half EXPORT sdk
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT sdk NAMESPACE Halfpipe:: DESTINATION ${config_dir})
if(simd_libraries)
  install(TARGETS ${simd_libraries} EXPORT simd)
  install(EXPORT simd NAMESPACE Halfpipe:: DESTINATION ${config_dir})
endif()

write_basic_package_version_file(HalfpipeConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/HalfpipeConfig.cmake ${PROJECT_BINARY_DIR}/HalfpipeConfigVersion.cmake
        DESTINATION ${config_dir})

# Paths count from the file's own place, so an unpacked archive works anywhere.
file(RELATIVE_PATH pc_includedir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN sdk_libraries " -l" pc_libraries)
configure_file(cmake/halfpipe.pc.in halfpipe.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/halfpipe.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_NAME halfpipe)
set(CPACK_PACKAGE_CONTACT "The Halfpipe authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "A gRPC service for half-precision tensor programs")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_PACKAGE_FILE_NAME halfpipe-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PROGRAMS_PACKAGE_NAME halfpipe)
set(CPACK_DEBIAN_PROGRAMS_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PROGRAMS_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PROGRAMS_DESCRIPTION "The server and the command-line client.")
set(CPACK_DEBIAN_DEV_PACKAGE_NAME libhalfpipe-dev)
set(CPACK_DEBIAN_DEV_PACKAGE_SECTION libdevel)
# Debian's package configuration for gRPC fails without the plugins of protobuf-compiler-grpc.
set(CPACK_DEBIAN_DEV_PACKAGE_DEPENDS "libabsl-dev, libgrpc++-dev, libprotobuf-dev, libssl-dev, \
libzip-dev, pkgconf, protobuf-compiler-grpc")
set(CPACK_DEBIAN_DEV_PACKAGE_SUGGESTS "libhwy-dev, libsleef-dev")
set(CPACK_DEBIAN_DEV_DESCRIPTION "The C++ SDK, the half-precision library and the .proto file.")
include(CPack)
