package scenario

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/rig/registry"
)

const resolvePod = pb.ImageMetadataService_ResolvePod_FullMethodName

// Field numbers of ResolvedContainer.
const (
	pinnedField              = 3
	containerConfigField     = 6
	containerProvenanceField = 7
)

// app is a workload, and the images that its containers must resolve to.
type app struct {
	*cluster.Workload
	images []*registry.Image
	pinned []string
}

func newApp(host, namespace, name string, images ...*registry.Image) app {
	a := app{Workload: &cluster.Workload{Namespace: namespace, Name: name}, images: images}
	for _, image := range images {
		a.Images = append(a.Images, image.Reference(host))
		a.ImageIDs = append(a.ImageIDs, host+"/"+image.Repository+"@"+image.Digest)
		a.pinned = append(a.pinned, image.Reference(host)+"@"+image.Digest)
	}
	return a
}

// admission asks about a new replica.
func (a app) admission(templates *cluster.Templates) *pb.ResolvePodRequest {
	return &pb.ResolvePodRequest{Namespace: a.Namespace, PodJson: templates.Admission(a.Workload, 0)}
}

// verify compares a decoded reply with the registry's images, and counts its hits.
func (a app) verify(reply *pb.ResolvePodResponse) (hits int, err error) {
	if len(reply.GetContainers()) != len(a.images) {
		return 0, fmt.Errorf("wrong answer for %s: %v", a.Name, reply)
	}
	for i, answer := range reply.Containers {
		if answer.PinnedReference != a.pinned[i] || !slices.Equal(answer.GetConfig().GetEntrypoint(), a.images[i].Entrypoint) {
			return 0, fmt.Errorf("wrong answer for %s: %v", a.Images[i], answer)
		}
		if answer.GetProvenance().GetCache() == pb.CacheStatus_CACHE_STATUS_HIT {
			hits++
		}
	}
	return hits, nil
}

func (a app) verifyEncoded(encoded []byte) error {
	var reply pb.ResolvePodResponse
	if err := proto.Unmarshal(encoded, &reply); err != nil {
		return err
	}
	_, err := a.verify(&reply)
	return err
}

// verifyHit reads just enough to know that every container is a hit on the right image.
func (a app) verifyHit(reply []byte) error {
	for _, pinned := range a.pinned {
		_, _, size := protowire.ConsumeField(reply)
		container := field(reply, 1)
		if string(field(container, pinnedField)) != pinned || len(field(container, containerConfigField)) == 0 {
			return fmt.Errorf("wrong answer for %s", pinned)
		}
		if err := isHit(field(container, containerProvenanceField), pinned); err != nil {
			return err
		}
		reply = reply[size:]
	}
	return nil
}

// podCalls asks for each app twice over: in order with a full check, and scattered, accepting only hits.
func podCalls(templates *cluster.Templates, apps []app) (fill, hits []*load.Call) {
	for i, j := range scattered(len(apps)) {
		fill = append(fill, load.NewCall(apps[i].admission(templates), apps[i].verifyEncoded))
		hits = append(hits, load.NewCall(apps[j].admission(templates), apps[j].verifyHit))
	}
	return fill, hits
}
