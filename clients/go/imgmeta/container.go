package imgmeta

import (
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"imgmeta.example/client/imgmetav1"
)

// Container is what one container of a pod will run, or what an image volume will hold.
type Container struct {
	Name string
	// Err is this container's own failure, of type [*Error]. The fields below are then empty, but
	// for Image and Caveats.
	Err error
	// PinnedReference is "registry/repository[:tag]@digest".
	PinnedReference string
	// Command is the whole command line by Kubernetes' rules, escaped so that it can be written
	// into the container's command as it is. Clear the container's args when doing so.
	Command []string
	// PlatformsAgree is false when the platforms that the pod may land on run different commands.
	PlatformsAgree bool
	// UID is the user ID that the process will have: runAsUser, or else the image's. It is nil if
	// UIDInPasswd is set, if the pod's platforms differ in it, and on Windows.
	UID *uint32
	// UIDInPasswd is true when the image's user is a name, so that only its /etc/passwd knows the ID.
	UIDInPasswd bool
	Config      *imgmetav1.ImageConfig
	Provenance  *imgmetav1.Provenance
	// Caveats say why a node may run something else. See [Container.Certain].
	Caveats []*imgmetav1.Caveat
	// Image is as written in the pod.
	Image string
	// Digest is what Image names: the index, for a multi-platform image.
	Digest string
	// Platforms are all that the image offers.
	Platforms []string
	// AllConfigs is filled by [AllPlatforms].
	AllConfigs []*imgmetav1.ImageConfig
	// Skipped is set by [SkipWithCommand]. Only Name and Image are then filled.
	Skipped bool
	// Verification is what the daemon's trust policy makes of Digest. See [Container.Trusted].
	Verification *imgmetav1.Verification
}

// The reasons of caveats. A newer daemon may give others.
const (
	// CaveatNodeMayHoldOlder marks a tag under IfNotPresent. Pinning the digest settles it.
	// Beside Err, it may also mark a digest that only the nodes which hold it can still run.
	CaveatNodeMayHoldOlder = "NODE_MAY_HOLD_OLDER"
	// CaveatNeverPulled marks the pull policy Never. Pinning would stop the pod from starting.
	CaveatNeverPulled = "NEVER_PULLED"
	// CaveatPlatformsDiffer marks a difference in command, user, environment or working directory.
	CaveatPlatformsDiffer = "PLATFORMS_DIFFER"
	// CaveatPlatformUnread marks that a platform which the pod may land on could not be read.
	CaveatPlatformUnread = "PLATFORM_UNREAD"
	// CaveatAmbiguousImage marks an image that runtimes may read differently.
	CaveatAmbiguousImage = "AMBIGUOUS_IMAGE"
	// CaveatMirrorUnread marks that a mirror which might answer a node did not answer the daemon.
	CaveatMirrorUnread = "MIRROR_UNREAD"
	// CaveatLayersEncrypted marks an image that only a node with its key can pull.
	CaveatLayersEncrypted = "LAYERS_ENCRYPTED"
	// CaveatNodeConfigUnknown marks an answer that depends on a setting of the nodes that the daemon cannot see.
	CaveatNodeConfigUnknown = "NODE_CONFIG_UNKNOWN"
	// CaveatRuntimesDiffer marks that nodes with another runtime take another image, or none.
	CaveatRuntimesDiffer = "RUNTIMES_DIFFER"
)

// HasCaveat reports whether a caveat has this reason.
func (c Container) HasCaveat(reason string) bool {
	return slices.ContainsFunc(c.Caveats, func(caveat *imgmetav1.Caveat) bool { return caveat.GetReason() == reason })
}

// Certain returns nil only if Config and Command hold for PinnedReference on every platform that
// the pod may land on. Otherwise it returns Err, or an [*Error] that matches [ErrUncertain].
//
// The caveats about a node's own copy of a tag do not count, since most pods have one.
func (c Container) Certain() error {
	return c.certainBut(CaveatNodeMayHoldOlder, CaveatNeverPulled)
}

// CertainCommand is [Container.Certain] for a caller that uses Command alone. The platforms may
// then differ in user, environment and working directory, as those of many images do.
func (c Container) CertainCommand() error {
	return c.certainBut(CaveatNodeMayHoldOlder, CaveatNeverPulled, CaveatPlatformsDiffer)
}

// certainBut counts every other caveat, even one that is newer than this client.
func (c Container) certainBut(harmless ...string) error {
	if c.Err != nil {
		return c.Err
	}
	for _, caveat := range c.Caveats {
		if !slices.Contains(harmless, caveat.GetReason()) {
			return uncertain(caveat.GetReason() + ": " + caveat.GetMessage())
		}
	}
	switch {
	case c.Config == nil:
		return uncertain("the image's config was not read")
	case !c.PlatformsAgree:
		return uncertain("the platforms that the pod may land on run different commands")
	}
	return nil
}

func uncertain(message string) error {
	return &Error{Reason: ErrUncertain, Message: message, status: status.New(codes.FailedPrecondition, message)}
}

func containersOf(replies []*imgmetav1.ResolvedContainer) []Container {
	containers := make([]Container, len(replies))
	for i, resolved := range replies {
		containers[i] = Container{
			Name:            resolved.GetName(),
			Err:             FromFailure(resolved.GetFailure()),
			PinnedReference: resolved.GetPinnedReference(),
			Command:         resolved.GetCommand(),
			PlatformsAgree:  resolved.GetPlatformsAgree(),
			UID:             resolved.Uid,
			UIDInPasswd:     resolved.GetUidInPasswd(),
			Config:          resolved.GetConfig(),
			Provenance:      resolved.GetProvenance(),
			Caveats:         resolved.GetProvenance().GetCaveats(),
			Image:           resolved.GetImage(),
			Digest:          resolved.GetDigest(),
			Platforms:       resolved.GetPlatforms(),
			AllConfigs:      resolved.GetAllConfigs(),
			Skipped:         resolved.GetSkipped(),
			Verification:    resolved.GetVerification(),
		}
	}
	return containers
}
