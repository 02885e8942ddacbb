package imgmeta

import (
	"context"
	"strings"

	"imgmeta.example/client/imgmetav1"
)

// Why a tag was passed over, as in [imgmetav1.PassedOverTag]. A newer daemon may give others.
const (
	PassedOverExcluded        = "EXCLUDED"
	PassedOverNotPullable     = "NOT_PULLABLE"
	PassedOverPlatformMissing = "PLATFORM_MISSING"
	PassedOverTooNew          = "TOO_NEW"
	PassedOverNotSigned       = "NOT_SIGNED"
)

// What a tag's age was counted from, as in [imgmetav1.TagAge].
const (
	AgeFirstSeen = "FIRST_SEEN"
	// AgeBuildTime is the publisher's own word.
	AgeBuildTime = "BUILD_TIME"
)

// LevelPolicy returns the policy that moves an image this far from its own tag. Set Exclude or
// MinAge on it to narrow the choice.
func LevelPolicy(level imgmetav1.TagPolicy_Level) *imgmetav1.TagPolicy {
	return &imgmetav1.TagPolicy{Rule: &imgmetav1.TagPolicy_Level_{Level: level}}
}

// SelectTag picks the best tag by a policy that passes its gates, and tells what it passed over.
//
// A policy by build time may read thousands of configs, so give ctx a deadline to suit.
func (c *Client) SelectTag(ctx context.Context, request *imgmetav1.SelectTagRequest) (*imgmetav1.SelectTagResponse, error) {
	return c.api.SelectTag(ctx, request)
}

// Retag returns image, spelt as it is, with another tag. A node runs the digest and ignores the
// tag, so a pinned image gets the new digest too. Any other stays unpinned.
func Retag(image, tag, digest string) string {
	name, _, isPinned := strings.Cut(image, "@")
	if colon := strings.LastIndex(name, ":"); colon > strings.LastIndex(name, "/") {
		name = name[:colon]
	}
	if isPinned {
		return name + ":" + tag + "@" + digest
	}
	return name + ":" + tag
}
