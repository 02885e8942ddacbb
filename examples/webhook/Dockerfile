# From the repository's root: docker build -f examples/webhook/Dockerfile -t imgmeta-webhook:0.2.0 .
ARG BUILD_IMAGE=docker.io/library/golang:1.26

FROM ${BUILD_IMAGE} AS build
COPY clients/go /src/clients/go
COPY examples/webhook /src/examples/webhook
# Static, because it is copied into other people's images.
RUN CGO_ENABLED=0 go build -C /src/examples/webhook -o /webhook .

FROM scratch
COPY --from=build /webhook /webhook
USER 65532:65532
ENTRYPOINT ["/webhook"]
