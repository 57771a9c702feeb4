# The last stage is the whole program. Each of the three before it replaces one of llm-d's images, whose manifests
# give arguments and no command: `docker build --target epp .`

# Rust 1.95 with a C compiler, and a Debian whose C library is no older than that image's.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin kvloom && cp target/release/kvloom /kvloom

FROM ${BASE_IMAGE} AS base
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY --from=build /kvloom /usr/local/bin/kvloom
# The paths of llm-d's programs, for manifests that do give a command, as KServe's do. Under each name, kvloom is that
# program.
RUN mkdir /app && for link in /app/epp /app/pd-sidecar /coordinator; do ln -s /usr/local/bin/kvloom $link; done
ENV HF_HOME=/tmp/huggingface
USER 65532:65532

FROM base AS epp
EXPOSE 9002 9003 9090
ENTRYPOINT ["kvloom", "epp"]

FROM base AS sidecar
EXPOSE 8000
ENTRYPOINT ["kvloom", "sidecar"]

FROM base AS coordinator
EXPOSE 8080 9090
ENTRYPOINT ["kvloom", "coordinator"]

FROM base AS kvloom
EXPOSE 8000
ENTRYPOINT ["kvloom"]
CMD ["serve", "--host", "0.0.0.0"]
