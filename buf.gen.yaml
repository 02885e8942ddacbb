# Run by scripts/generate. protoc-gen-go is that of clients/go/go.mod, since stubs must not be newer than their runtime.
version: v2
plugins:
  - local: [go, -C, clients/go, run, google.golang.org/protobuf/cmd/protoc-gen-go]
    out: clients/go
    opt: &options
      - module=imgmeta.example/client
      - Mimgmeta/v1/imgmeta.proto=imgmeta.example/client/imgmetav1
  - local: [go, run, google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2]
    out: clients/go
    opt: *options
