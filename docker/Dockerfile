# From the repository's root: docker build -f docker/Dockerfile -t imgmeta:0.2.0 .

# The only base image: Debian with Rust. The C library and CA roots are copied from it too.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm

FROM ${BUILD_IMAGE} AS build
ARG CARGO_TARGET_DIR=/var/cache/imgmeta
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/var/cache/imgmeta \
    cargo build --release --locked --bin imgmeta && cp "$CARGO_TARGET_DIR/release/imgmeta" /imgmeta

# To package a binary that is already built, replace this stage: --build-context binary=FOLDER
FROM scratch AS binary
COPY --from=build /imgmeta /imgmeta

FROM ${BUILD_IMAGE} AS root
COPY --from=binary /imgmeta /out/bin/imgmeta
COPY LICENSE /out/LICENSE
# The package records let scanners see which C library this is.
RUN cp --parents --dereference /etc/ssl/certs/ca-certificates.crt /etc/os-release \
        $(ldd /out/bin/imgmeta | grep -o '/[^ ]*') /out \
    && mkdir -p /out/var/lib/dpkg/status.d \
    && for package in libc6 libgcc-s1; do \
        dpkg-query --status $package > /out/var/lib/dpkg/status.d/$package \
        && cp --parents --dereference /usr/share/doc/$package/copyright /out || exit; \
    done \
    && /out/bin/imgmeta --version

FROM scratch
COPY --from=root /out /
ENV PATH=/bin
USER 65532:65532
ENTRYPOINT ["/bin/imgmeta"]
CMD ["serve"]
