package scenario

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/load"
	"imgmeta.example/rig/registry"
)

const getImageConfig = pb.ImageMetadataService_GetImageConfig_FullMethodName

// Field numbers of GetImageConfigResponse and Provenance.
const (
	digestField     = 1
	configField     = 3
	provenanceField = 6
	cacheField      = 1
)

// key is one image as one identity asks for it.
type key struct {
	image   *registry.Image
	request *pb.GetImageConfigRequest
}

func newKey(host string, image *registry.Image, identity *pb.Identity) key {
	return key{image, &pb.GetImageConfigRequest{Image: image.Reference(host), Identity: identity}}
}

// verify compares a decoded reply with the registry's image.
func (k key) verify(reply *pb.GetImageConfigResponse) error {
	config := reply.GetConfig()
	if reply.GetDigest() != k.image.Digest || config.GetConfigDigest() != k.image.ConfigDigest ||
		!slices.Equal(config.GetEntrypoint(), k.image.Entrypoint) {
		return fmt.Errorf("wrong answer for %s: %v", k.request.Image, reply)
	}
	return nil
}

// verifyEncoded decodes a whole reply, which may be a hit or a miss.
func (k key) verifyEncoded(encoded []byte) error {
	var reply pb.GetImageConfigResponse
	if err := proto.Unmarshal(encoded, &reply); err != nil {
		return err
	}
	return k.verify(&reply)
}

// verifyHit reads just enough to know a hit on the right image. Decoding all of a reply would
// cost the generator as much as it cost the server.
func (k key) verifyHit(reply []byte) error {
	if string(field(reply, digestField)) != k.image.Digest || len(field(reply, configField)) == 0 {
		return fmt.Errorf("wrong answer for %s", k.request.Image)
	}
	return isHit(field(reply, provenanceField), k.request.Image)
}

func isHit(provenance []byte, image string) error {
	if cache, _ := protowire.ConsumeVarint(field(provenance, cacheField)); cache != uint64(pb.CacheStatus_CACHE_STATUS_HIT) {
		return fmt.Errorf("%s was %v, not a hit", image, pb.CacheStatus(cache))
	}
	return nil
}

// field returns the content of a message's first field of that number, or nil.
func field(message []byte, want protowire.Number) []byte {
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			return nil
		}
		if number == want {
			value := message[protowire.SizeTag(number):size]
			if kind == protowire.BytesType {
				value, _ = protowire.ConsumeBytes(value)
			}
			return value
		}
		message = message[size:]
	}
	return nil
}

// fillCalls asks for each key in order.
func fillCalls(keys []key) []*load.Call {
	calls := make([]*load.Call, len(keys))
	for i, k := range keys {
		calls[i] = load.NewCall(k.request, k.verifyEncoded)
	}
	return calls
}

// hitCalls asks for each key in a scattered order, and accepts only hits.
func hitCalls(keys []key) []*load.Call {
	calls := make([]*load.Call, len(keys))
	for i, j := range scattered(len(keys)) {
		calls[i] = load.NewCall(keys[j].request, keys[j].verifyHit)
	}
	return calls
}
