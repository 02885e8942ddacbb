# Run by scripts/generate. The plugins' versions are pinned in clients/go/go.mod.
version: v2
plugins:
  - local: [go, -C, clients/go, tool, protoc-gen-go]
    out: clients/go
    opt: &options
      - module=imgmeta.example/client
      - Mimgmeta/v1/imgmeta.proto=imgmeta.example/client/imgmetav1
  - local: [go, -C, clients/go, tool, protoc-gen-go-grpc]
    out: clients/go
    opt: *options
