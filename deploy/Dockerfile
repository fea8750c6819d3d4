# From the repository's root:
#
#   docker build -f deploy/Dockerfile --target cpu -t halfpipe:0.1.0 .
#   docker build -f deploy/Dockerfile --target cuda -t halfpipe:0.1.0-cuda .

ARG BASE=docker.io/library/debian:12-slim
# Any image with a shell and the CUDA toolkit in /usr/local/cuda.
ARG TOOLKIT=docker.io/nvidia/cuda:13.0.1-devel-ubuntu24.04

FROM ${BASE} AS source
WORKDIR /src
COPY scripts/packages.txt scripts/
RUN apt-get update -qq \
 && apt-get install -y -qq --no-install-recommends dpkg-dev file \
      $(awk '$1 == "build" { print $2 }' scripts/packages.txt)
COPY . .
# These let a mounted /root/.cache/ccache serve this build.
ENV CCACHE_BASEDIR=/src CCACHE_NOHASHDIR=1 LANG=C.UTF-8
ARG CMAKE_BUILD_PARALLEL_LEVEL

FROM source AS build-cpu
RUN cmake --preset release -DHALFPIPE_BUILD_TESTS=OFF -DHALFPIPE_CUDA=OFF \
 && cmake --build --preset release --target halfpipe halfpipe-server \
 && cpack --config build/release/CPackConfig.cmake -G DEB

# Only what CMake looks for, and the libraries that the server loads.
FROM ${TOOLKIT} AS toolkit
WORKDIR /usr/local/cuda
RUN mkdir -p /to-build /to-run \
 && cp -RL --parents bin/nvcc include lib64/libcudart.so /to-build \
 && cp -L lib64/libcublasLt.so.?? lib64/libnvrtc.so.?? lib64/libnvrtc-builtins.so.??.? /to-run

FROM source AS build-cuda
COPY --from=toolkit /to-build /usr/local/cuda
RUN cmake --preset release -DHALFPIPE_BUILD_TESTS=OFF -DHALFPIPE_CUDA=ON \
 && cmake --build --preset release --target halfpipe halfpipe-server \
 && cpack --config build/release/CPackConfig.cmake -G DEB

FROM ${BASE} AS runtime
EXPOSE 50051
# The data directory lies below the volume's root, which its user may not own.
RUN install -d -m 700 -o 65532 -g 65532 /var/lib/halfpipe
VOLUME /var/lib/halfpipe
# With TLS on, set FLAGS_tls_ca and the like in the container's environment.
HEALTHCHECK --interval=10s --timeout=10s --start-period=5m \
  CMD ["halfpipe", "health", "--timeout=5s", "--tryfromenv=tls,tls_ca,tls_cert,tls_key,tls_server_name"]
# It starts only with --token_file, --tls_client_ca or --allow_anonymous.
ENTRYPOINT ["halfpipe-server", "--listen=0.0.0.0:50051", "--data_dir=/var/lib/halfpipe/data"]
CMD []

FROM runtime AS cuda
COPY --from=toolkit /to-run /usr/local/lib
COPY --from=build-cuda /src/build/release/packages/halfpipe_*.deb /tmp/
RUN apt-get update -qq \
 && apt-get install -y -qq --no-install-recommends ca-certificates /tmp/halfpipe_*.deb \
 && rm -rf /tmp/*.deb /var/lib/apt/lists/* /var/cache/apt/* \
 && ldconfig \
 && install -d -o 65532 -g 65532 /var/cache/halfpipe
# The server keeps compiled kernels under /var/cache/halfpipe. Mount a volume there to keep them for
# the next container.
ENV XDG_CACHE_HOME=/var/cache
# NVIDIA's container runtime supplies the driver. GKE mounts it under /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532:65532

FROM runtime AS cpu
COPY --from=build-cpu /src/build/release/packages/halfpipe_*.deb /tmp/
RUN apt-get update -qq \
 && apt-get install -y -qq --no-install-recommends ca-certificates /tmp/halfpipe_*.deb \
 && rm -rf /tmp/*.deb /var/lib/apt/lists/* /var/cache/apt/*
USER 65532:65532
