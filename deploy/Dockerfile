# From the root of the repository: docker build -f deploy/Dockerfile -t kvdepot .
#
# The image has no CUDA libraries: the runtime is linked in, and the container toolkit mounts the driver.
# It needs driver 580. With --build-arg CUDA_VERSION=12.8.1, driver 570 will do.

ARG CUDA_VERSION=13.0.2
FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS cuda

FROM debian:12-slim AS build
WORKDIR /src
COPY . .
RUN --mount=from=cuda,source=/usr/local/cuda,target=/usr/local/cuda KVDEPOT_CUDA=ON ./run dist programs

FROM debian:12-slim
COPY --from=build /src/dist /opt/kvdepot
# For cluster.tls.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -r /var/lib/apt/lists/*
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin kvdepot \
 && install -d -o kvdepot -g kvdepot /run/kvdepot /run/kvdepot-helper /var/cache/kvdepot
ENV PATH=/opt/kvdepot/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
HEALTHCHECK --interval=10s --start-period=2m CMD ["kvdepot", "health"]
ENTRYPOINT ["kvdepotd", "--socket", "/run/kvdepot/kvdepot.sock"]
