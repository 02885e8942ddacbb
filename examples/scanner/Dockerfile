# From the repository's root, after building imgmeta's own image:
#   docker build -f examples/scanner/Dockerfile -t imgmeta-scanner:0.2.0 .
ARG IMGMETA_IMAGE=imgmeta:0.2.0
ARG TRIVY_IMAGE=ghcr.io/aquasecurity/trivy:0.70.0

FROM ${TRIVY_IMAGE} AS trivy

FROM ${IMGMETA_IMAGE}
COPY --from=trivy /usr/local/bin/trivy /bin/trivy
