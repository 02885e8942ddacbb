// Command mapserver is peer (b): a grpc-go server that answers GetImageConfig from a map keyed by
// image and credential hash. It fills the map from a running imgmeta, so both send the same replies.
package main

import (
	"context"
	"crypto/sha256"
	"flag"
	"fmt"
	"log"
	"net"
	"runtime/debug"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"
	pb "imgmeta.example/client/imgmetav1"
)

const lifetime = 5 * time.Minute

type key struct {
	image      string
	credential [sha256.Size]byte
}

type entry struct {
	reply   *pb.GetImageConfigResponse
	expires time.Time
}

type server struct {
	pb.UnimplementedImageMetadataServiceServer
	upstream  pb.ImageMetadataServiceClient
	preEncode bool

	mu      sync.RWMutex
	entries map[key]entry
}

func (s *server) GetImageConfig(ctx context.Context, request *pb.GetImageConfigRequest) (*pb.GetImageConfigResponse, error) {
	k := key{request.GetImage(), sha256.Sum256(request.GetIdentity().GetDockerConfig())}
	s.mu.RLock()
	found := s.entries[k]
	s.mu.RUnlock()
	if time.Now().Before(found.expires) {
		return found.reply, nil
	}

	reply, err := s.upstream.GetImageConfig(ctx, request)
	if err != nil {
		return nil, err
	}
	if s.preEncode {
		encoded, err := proto.Marshal(reply)
		if err != nil {
			return nil, err
		}
		// Unknown fields are copied to the wire as they are.
		reply = &pb.GetImageConfigResponse{}
		reply.ProtoReflect().SetUnknown(encoded)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.entries[k] = entry{reply, time.Now().Add(lifetime)}
	return reply, nil
}

func main() {
	upstream := flag.String("upstream", "", "address of the imgmeta that answers misses")
	tuned := flag.Bool("tuned", false, "store encoded replies, and spend memory to collect garbage less often")
	flag.Parse()
	if *tuned {
		debug.SetGCPercent(400)
	}

	conn, err := grpc.NewClient("passthrough:///"+*upstream, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	// Workers spare each call a new goroutine and the growth of its stack.
	grpcServer := grpc.NewServer(grpc.NumStreamWorkers(128))
	pb.RegisterImageMetadataServiceServer(grpcServer, &server{
		upstream:  pb.NewImageMetadataServiceClient(conn),
		preEncode: *tuned,
		entries:   map[key]entry{},
	})
	fmt.Println(listener.Addr())
	log.Fatal(grpcServer.Serve(listener))
}
