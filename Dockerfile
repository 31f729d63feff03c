# `cargo xtask dist` builds the same image, for amd64 and arm64 at once, with no container engine.
FROM rust:1.95-bookworm AS build
WORKDIR /rolewall
COPY . .
RUN cargo xtask dist --native

FROM scratch
COPY --from=build /rolewall/target/dist/*/root /
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/rolewall"]
CMD ["agent"]
