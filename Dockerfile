# The last stage is the whole program. Each of the three before it replaces one of llm-d's images, whose manifests
# give arguments and no command: `docker build --target epp .`

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin kvloom && cp target/release/kvloom /kvloom

FROM debian:bookworm-slim AS base
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*
COPY --from=build /kvloom /usr/local/bin/kvloom
ENV HF_HOME=/tmp/huggingface
USER 65532:65532

FROM base AS epp
EXPOSE 9002 9003 9090
ENTRYPOINT ["kvloom", "epp"]

FROM base AS sidecar
EXPOSE 8000
ENTRYPOINT ["kvloom", "sidecar"]

FROM base AS coordinator
EXPOSE 8080
ENTRYPOINT ["kvloom", "coordinator"]

FROM base
EXPOSE 8000
ENTRYPOINT ["kvloom"]
CMD ["serve", "--host", "0.0.0.0"]
