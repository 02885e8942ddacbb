// Command mapserver is peer (b): a grpc-go server that answers GetImageConfig and ResolvePod from
// maps. It fills them from a running imgmeta, so both send the same replies.
package main

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "imgmeta.example/client/imgmetav1"
	corev1 "k8s.io/api/core/v1"
)

const lifetime = 5 * time.Minute

type key struct {
	image      string
	credential [sha256.Size]byte
}

type containerKey struct{ namespace, secret, image, name string }

type entry[V any] struct {
	value   *V
	expires time.Time
}

type cache[K comparable, V any] struct {
	mu      sync.RWMutex
	entries map[K]entry[V]
}

func (c *cache[K, V]) get(k K) *V {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if found := c.entries[k]; time.Now().Before(found.expires) {
		return found.value
	}
	return nil
}

func (c *cache[K, V]) put(k K, value *V) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries == nil {
		c.entries = map[K]entry[V]{}
	}
	c.entries[k] = entry[V]{value, time.Now().Add(lifetime)}
}

type server struct {
	pb.UnimplementedImageMetadataServiceServer
	upstream   pb.ImageMetadataServiceClient
	configs    cache[key, pb.GetImageConfigResponse]
	containers cache[containerKey, pb.ResolvedContainer]
}

func (s *server) GetImageConfig(ctx context.Context, request *pb.GetImageConfigRequest) (*pb.GetImageConfigResponse, error) {
	k := key{request.GetImage(), sha256.Sum256(request.GetIdentity().GetDockerConfig())}
	if reply := s.configs.get(k); reply != nil {
		return reply, nil
	}
	reply, err := s.upstream.GetImageConfig(ctx, request)
	if err == nil {
		s.configs.put(k, reply)
	}
	return reply, err
}

func (s *server) ResolvePod(ctx context.Context, request *pb.ResolvePodRequest) (*pb.ResolvePodResponse, error) {
	var pod corev1.Pod
	if err := json.Unmarshal(request.GetPodJson(), &pod); err != nil {
		return nil, err
	}
	keyOf := func(i int) containerKey {
		container := &pod.Spec.Containers[i]
		return containerKey{request.GetNamespace(), pod.Spec.ImagePullSecrets[0].Name, container.Image, container.Name}
	}
	answers := make([]*pb.ResolvedContainer, len(pod.Spec.Containers))
	for i := range answers {
		answers[i] = s.containers.get(keyOf(i))
	}
	if !slices.Contains(answers, nil) {
		return &pb.ResolvePodResponse{Containers: answers}, nil
	}
	reply, err := s.upstream.ResolvePod(ctx, request)
	for i, answer := range reply.GetContainers() {
		s.containers.put(keyOf(i), answer)
	}
	return reply, err
}

func main() {
	upstream := flag.String("upstream", "", "address of the imgmeta that answers misses")
	flag.Parse()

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
	pb.RegisterImageMetadataServiceServer(grpcServer, &server{upstream: pb.NewImageMetadataServiceClient(conn)})
	fmt.Println(listener.Addr())
	log.Fatal(grpcServer.Serve(listener))
}
