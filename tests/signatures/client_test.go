package signatures

import (
	"errors"
	"strings"
	"testing"

	"imgmeta.example/client/imgmeta"
	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/rig"
	"imgmeta.example/rig/sigstore"
)

func TestTheGoClientVerifiesAndJoinsADocumentsParts(t *testing.T) {
	t.Parallel()
	s := newTenant(t)
	signer, signed, unsigned := s.sigstore.Keyed(), s.push("app:v1"), s.push("app:v2")
	sbom := `{"a":"` + strings.Repeat("x", 1<<20) + `"}`
	s.AttachBundle(signed, signer, sigstore.Statement(signed.Digest, sigstore.SPDX, sbom))
	client := rig.Must(imgmeta.New(s.serve("--trust-policy=" + s.policy(s.rule("*", signer))).Address))
	defer client.Close()
	asPod := &pb.Identity{Source: &pb.Identity_Pod{Pod: &pb.PodIdentity{Namespace: s.namespace.Name, PullSecrets: []string{"pull"}}}}

	equal(t, rig.Must(client.VerifyImage(t.Context(), &pb.VerifyImageRequest{Image: signed.Reference, Identity: asPod})).GetPinnedReference(), signed.Pinned())
	_, err := client.VerifyImage(t.Context(), &pb.VerifyImageRequest{Image: unsigned.Reference, Identity: asPod})
	equal(t, imgmeta.Unverified(err), true)

	request := &pb.GetAttachmentRequest{Image: signed.Reference, Identity: asPod, Kind: pb.AttachmentKind_ATTACHMENT_KIND_SBOM, Signed: true}
	document := rig.Must(client.GetAttachment(t.Context(), request))
	equal(t, string(document.GetData()), sbom)
	equal(t, document.GetSignature().GetSubject(), signed.Digest)
	request.Image = unsigned.Reference
	_, err = client.GetAttachment(t.Context(), request)
	equal(t, errors.Is(err, imgmeta.ErrAttachmentNotFound), true)

	trusted := func(image rig.Image, options ...imgmeta.PodOption) error {
		object := []byte(rig.JSON(pod(image.Reference, "IfNotPresent")))
		return rig.Must(client.InspectObject(t.Context(), s.namespace.Name, object, options...)).Containers[0].Trusted()
	}
	equal(t, trusted(signed), nil)
	equal(t, trusted(signed, imgmeta.DigestsOnly()), nil)
	equal(t, imgmeta.Unverified(trusted(unsigned)), true)
	equal(t, errors.Is(imgmeta.Container{}.Trusted(), imgmeta.ErrUncertain), true)
}
