package imgmeta

import (
	"context"
	"errors"
	"io"
	"time"

	"imgmeta.example/client/imgmetav1"
)

// A document may be 64 MiB.
const attachmentTimeout = 2 * time.Minute

// VerifyImage checks an image's signatures against request.Signer, or else the daemon's trust policy.
// Run the reply's PinnedReference, since a tag may move.
//
// An image that does not verify is an error for which [Unverified] is true. After any other error,
// such as an outage, nothing is known of the image.
func (c *Client) VerifyImage(ctx context.Context, request *imgmetav1.VerifyImageRequest) (*imgmetav1.VerifyImageResponse, error) {
	return c.api.VerifyImage(ctx, request)
}

// GetAttachment returns an image's SBOM, provenance or other attested document, whole and unwrapped, in
// the reply's Data. An image that has none gives [ErrAttachmentNotFound].
//
// A context with no deadline gets one of two minutes.
func (c *Client) GetAttachment(ctx context.Context, request *imgmetav1.GetAttachmentRequest) (*imgmetav1.GetAttachmentResponse, error) {
	if _, ok := ctx.Deadline(); !ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, attachmentTimeout)
		defer cancel()
	}
	stream, err := c.api.GetAttachment(ctx, request)
	if err != nil {
		return nil, err
	}
	whole, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	for {
		part, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return whole, nil
		} else if err != nil {
			return nil, err
		}
		whole.Data = append(whole.Data, part.GetData()...)
	}
}

// Unverified reports whether err says that an image is known not to verify.
func Unverified(err error) bool {
	return errors.Is(err, ErrNotSigned) || errors.Is(err, ErrNoTrustRule)
}

// Trusted returns nil only if the daemon's trust policy accepts the container's Digest, as signed or as
// exempt. A daemon with no policy has accepted nothing, which gives [ErrUncertain].
func (c Container) Trusted() error {
	switch status := c.Verification.GetStatus(); {
	case status == imgmetav1.VerificationStatus_VERIFICATION_STATUS_VERIFIED, status == imgmetav1.VerificationStatus_VERIFICATION_STATUS_EXEMPT:
		return nil
	case c.Verification.GetFailure() != nil:
		return FromFailure(c.Verification.GetFailure())
	case c.Err != nil:
		return c.Err
	}
	return uncertain("the image was not verified: it was skipped, or the daemon has no --trust-policy")
}
