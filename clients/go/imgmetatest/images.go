package imgmetatest

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"imgmeta.example/client/imgmeta"
	pb "imgmeta.example/client/imgmetav1"
)

// Image is what a reference names.
type Image struct {
	// Configs has one entry for each platform. An empty Platform is linux/amd64, and no entry at all
	// is one empty config.
	Configs []*pb.ImageConfig
	// PullSecret, as "namespace/name", makes the image private to pods that list that Secret.
	PullSecret       string
	IndexAnnotations map[string]string
	// Caveats are given with every answer, beside those that follow from the pod.
	Caveats []*pb.Caveat
}

type stored struct {
	Image
	digest  string
	failure *pb.Failure
}

// Push makes reference name image, and returns its digest. The pinned reference names it too.
func (s *Server) Push(reference string, image Image) string {
	configs, content := slices.Clone(image.Configs), sha256.New()
	if len(configs) == 0 {
		configs = []*pb.ImageConfig{{}}
	}
	for i, config := range configs {
		configs[i] = proto.Clone(config).(*pb.ImageConfig)
		configs[i].Platform = cmp.Or(config.GetPlatform(), "linux/amd64")
		fmt.Fprintln(content, prototext.Format(configs[i]))
	}
	image.Configs = configs
	entry := stored{Image: image, digest: fmt.Sprintf("sha256:%x", content.Sum(nil))}
	if _, digest, isPinned := strings.Cut(reference, "@"); isPinned {
		entry.digest = digest
	}

	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.images[reference], s.images[entry.pinned(reference)] = entry, entry
	return entry.digest
}

// Fail makes each look-up of reference fail, with the reason's usual code, until the next Push.
func (s *Server) Fail(reference string, reason imgmeta.Reason, retryAfter time.Duration) {
	failure := because(reason, "%s was set to fail", reference)
	if retryAfter > 0 {
		failure.RetryDelay = durationpb.New(retryAfter)
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.images[reference] = stored{failure: failure}
}

func (s *Server) find(reference string, identity *pb.PodIdentity) (stored, *pb.Failure) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	image, exists := s.images[reference]
	opens := func(name string) bool { return identity.GetNamespace()+"/"+name == image.PullSecret }
	switch {
	case !exists:
		return stored{}, because(imgmeta.ErrImageNotFound, "%s was never pushed", reference)
	case image.PullSecret != "" && !slices.ContainsFunc(identity.GetPullSecrets(), opens):
		return stored{}, because(imgmeta.ErrCredentialsRejected, "%s needs the Secret %s", reference, image.PullSecret)
	}
	return image, image.failure
}

func (s stored) pinned(reference string) string {
	name, _, _ := strings.Cut(reference, "@")
	return name + "@" + s.digest
}

func (s stored) provenance() *pb.Provenance {
	credential := &pb.CredentialSource{Kind: "anonymous"}
	if s.PullSecret != "" {
		credential = &pb.CredentialSource{Kind: "secret", Secret: s.PullSecret}
	}
	return &pb.Provenance{Cache: pb.CacheStatus_CACHE_STATUS_HIT, Credential: credential, Caveats: slices.Clone(s.Caveats)}
}

func (s stored) forPlatforms(platforms ...string) (configs configList, failure *pb.Failure) {
	for _, platform := range platforms {
		configs = append(configs, configList(s.Configs).on(split(platform))...)
	}
	if configs == nil {
		return nil, because(imgmeta.ErrPlatformNotFound, "the image offers only %v", platformsOf(s.Configs))
	}
	return configs, nil
}

type configList []*pb.ImageConfig

// on returns the configs for an OS and architecture. An empty one is any.
func (l configList) on(os, architecture string) (matching configList) {
	for _, config := range l {
		ownOS, ownArchitecture := split(config.Platform)
		if cmp.Or(os, ownOS) == ownOS && cmp.Or(architecture, ownArchitecture) == ownArchitecture {
			matching = append(matching, config)
		}
	}
	return matching
}

func split(platform string) (os, architecture string) {
	os, rest, _ := strings.Cut(platform, "/")
	architecture, _, _ = strings.Cut(rest, "/")
	return os, architecture
}

func platformsOf(configs []*pb.ImageConfig) (platforms []string) {
	for _, config := range configs {
		platforms = append(platforms, config.Platform)
	}
	return platforms
}

func (s service) ResolveDigest(_ context.Context, request *pb.ResolveDigestRequest) (*pb.ResolveDigestResponse, error) {
	image, failure := s.server.find(request.Image, request.Identity.GetPod())
	if failure != nil {
		return nil, asStatus(failure)
	}
	return &pb.ResolveDigestResponse{Digest: image.digest, PinnedReference: image.pinned(request.Image), Provenance: image.provenance()}, nil
}

func (s service) GetImageConfig(_ context.Context, request *pb.GetImageConfigRequest) (*pb.GetImageConfigResponse, error) {
	image, failure := s.server.find(request.Image, request.Identity.GetPod())
	if failure != nil {
		return nil, asStatus(failure)
	}
	configs, failure := image.forPlatforms(request.Platform)
	if failure != nil {
		return nil, asStatus(failure)
	}
	reply := &pb.GetImageConfigResponse{
		Digest:           image.digest,
		PinnedReference:  image.pinned(request.Image),
		Config:           configs[0],
		Platforms:        platformsOf(image.Configs),
		Provenance:       image.provenance(),
		IndexAnnotations: image.IndexAnnotations,
	}
	if request.AllPlatforms {
		reply.AllConfigs = image.Configs
	}
	return reply, nil
}

func because(reason imgmeta.Reason, format string, values ...any) *pb.Failure {
	return &pb.Failure{Reason: string(reason), Message: fmt.Sprintf(format, values...), Code: int32(codeOf(reason))}
}

func codeOf(reason imgmeta.Reason) codes.Code {
	switch reason {
	case imgmeta.ErrInvalidReference, imgmeta.ErrInvalidRequest:
		return codes.InvalidArgument
	case imgmeta.ErrImageNotFound, imgmeta.ErrPlatformNotFound, imgmeta.ErrWorkloadNotFound, imgmeta.ErrNoMatchingTag:
		return codes.NotFound
	case imgmeta.ErrCredentialsRejected, imgmeta.ErrNamespaceNotAllowed, imgmeta.ErrRegistryNotAllowed:
		return codes.PermissionDenied
	case imgmeta.ErrCallerUnknown:
		return codes.Unauthenticated
	case imgmeta.ErrRateLimited, imgmeta.ErrOverloaded:
		return codes.ResourceExhausted
	case imgmeta.ErrDigestMismatch:
		return codes.DataLoss
	}
	if imgmeta.Retryable(&imgmeta.Error{Reason: reason}) {
		return codes.Unavailable
	}
	return codes.FailedPrecondition
}

func asStatus(failure *pb.Failure) error {
	detailed, err := status.New(codes.Code(failure.Code), failure.Message).WithDetails(
		&errdetails.ErrorInfo{Domain: "imgmeta", Reason: failure.Reason},
		&errdetails.RetryInfo{RetryDelay: failure.RetryDelay})
	if err != nil {
		return err
	}
	return detailed.Err()
}
