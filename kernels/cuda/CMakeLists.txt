# Only the toolkit's headers are used here. Its libraries are loaded at run time.
find_package(CUDAToolkit 12 QUIET)
option(HALFPIPE_CUDA "Build the CUDA device" ${CUDAToolkit_FOUND})

halfpipe_library(cuda SOURCES without_toolkit.cc PUBLIC halfpipe_device)
