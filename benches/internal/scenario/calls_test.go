package scenario

import (
	"testing"

	"google.golang.org/protobuf/proto"
	pb "imgmeta.example/client/imgmetav1"
)

func TestOnlyAHitOnTheRightImageCounts(t *testing.T) {
	k := newKey("registry.test", build(0), nil)
	for name, c := range map[string]struct {
		spoil func(*pb.GetImageConfigResponse)
		right bool
	}{
		"unchanged":     {func(*pb.GetImageConfigResponse) {}, true},
		"another image": {func(r *pb.GetImageConfigResponse) { r.Digest = build(1).Digest }, false},
		"no config":     {func(r *pb.GetImageConfigResponse) { r.Config = nil }, false},
		"no provenance": {func(r *pb.GetImageConfigResponse) { r.Provenance = nil }, false},
		"a miss":        {func(r *pb.GetImageConfigResponse) { r.Provenance.Cache = pb.CacheStatus_CACHE_STATUS_MISS }, false},
	} {
		reply := &pb.GetImageConfigResponse{
			Digest:     k.image.Digest,
			Config:     &pb.ImageConfig{Entrypoint: k.image.Entrypoint},
			Provenance: &pb.Provenance{Cache: pb.CacheStatus_CACHE_STATUS_HIT},
		}
		c.spoil(reply)
		encoded, err := proto.Marshal(reply)
		if err != nil {
			t.Fatal(err)
		}
		if err := k.verifyHit(encoded); (err == nil) != c.right {
			t.Errorf("%s: the verdict is %v", name, err)
		}
	}
}
