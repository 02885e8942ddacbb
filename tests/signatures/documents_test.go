package signatures

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"imgmeta.example/rig"
	"imgmeta.example/rig/sigstore"
)

const spdxType = "application/spdx+json"

// withBuildKit returns an index like the image's, with these statements about its amd64 manifest.
func (s *site) withBuildKit(image rig.Image, isArtifact bool, statements ...string) rig.Image {
	amd64 := s.Platform(image, "amd64")
	var layers []sigstore.Layer
	for _, statement := range statements {
		annotations := map[string]string{"in-toto.io/predicate-type": sigstore.PredicateTypeOf(statement)}
		layers = append(layers, sigstore.Layer{MediaType: sigstore.StatementType, Content: statement, Annotations: annotations})
	}
	fields := Map{}
	if isArtifact {
		fields["artifactType"] = "application/vnd.docker.attestation.manifest.v1+json"
		fields["subject"] = Map{"mediaType": "application/vnd.oci.image.manifest.v1+json", "digest": amd64.Digest, "size": 1}
	}
	entry := s.PutManifest(image, "", fields, layers...)
	entry["platform"] = Map{"os": "unknown", "architecture": "unknown"}
	entry["annotations"] = Map{"vnd.docker.reference.type": "attestation-manifest", "vnd.docker.reference.digest": amd64.Digest}
	return s.PutIndex(image, rig.Unique("built"), append(s.Entries(image, image.Digest), entry)...)
}

// kinds lists what `imgmeta referrers` says each attachment holds.
func (s *site) kinds(image rig.Image) string {
	var listed struct{ Referrers []struct{ Kinds []string } }
	if err := json.Unmarshal([]byte(s.imgmeta("referrers", image, "-o=json").stdout), &listed); err != nil {
		s.t.Error(err)
	}
	var all []string
	for _, referrer := range listed.Referrers {
		all = append(all, strings.ReplaceAll(strings.Join(referrer.Kinds, "+"), "ATTACHMENT_KIND_", ""))
	}
	slices.Sort(all)
	return strings.Join(all, " ")
}

func TestAnSBOMIsFoundWhereverItHangs(t *testing.T) {
	t.Parallel()
	const sbom = `{"spdxVersion":"SPDX-2.3","name":"é"}`
	s := newSite(t)
	signer := s.sigstore.Keyed()
	about := func(subject rig.Image) string { return sigstore.Statement(subject.Digest, sigstore.SPDX, sbom) }
	layouts := map[string]func(subject rig.Image){
		"a plain referrer": func(it rig.Image) { s.Attach(it, spdxType, nil, sigstore.Layer{MediaType: spdxType, Content: sbom}) },
		"oras's untyped layer": func(it rig.Image) {
			s.Attach(it, spdxType, nil, sigstore.Layer{MediaType: "application/vnd.oci.image.layer.v1.tar", Content: sbom})
		},
		"a .sbom": func(it rig.Image) {
			s.PutTagged(it, ".sbom", sigstore.Layer{MediaType: "text/spdx+json", Content: sbom})
		},
		"an .att":  func(it rig.Image) { s.PutTagged(it, ".att", signer.Att(about(it))) },
		"a bundle": func(it rig.Image) { s.AttachBundle(it, signer, about(it)) },
	}
	for _, hasAPI := range []bool{false, true} {
		for name, attach := range layouts {
			s.hasAPI.Store(hasAPI)
			onIndex, onPlatform := s.push("app:index"), s.push("app:platform")
			attach(onIndex)
			attach(s.Platform(onPlatform, "amd64"))
			t.Run(fmt.Sprint(name, "/API ", hasAPI), func(t *testing.T) {
				for _, image := range []rig.Image{onIndex, onPlatform} {
					equal(t, s.imgmeta("sbom", image).stdout, sbom)
					equal(t, s.kinds(image), "SBOM")
				}
				s.imgmeta("provenance", onIndex).exits(t, notFound, "ATTACHMENT_NOT_FOUND")
				s.imgmeta("sbom", onPlatform, "--platform=linux/arm64").exits(t, notFound, "linux/arm64")
			})
		}
	}
}

func TestBuildKitsEntriesAreListedAndRead(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	for _, isArtifact := range []bool{false, true} {
		image := s.push("app:v1")
		amd64 := s.Platform(image, "amd64").Digest
		built := s.withBuildKit(image, isArtifact, sigstore.Statement(amd64, sigstore.SPDX, `"SPDXVersion: 2.3\n"`), sigstore.Statement(amd64, sigstore.Provenance, `{"b":1}`))
		s.Sign(built, s.sigstore.Keyed())
		equal(t, s.imgmeta("sbom", built).stdout, "SPDXVersion: 2.3\n")
		equal(t, s.imgmeta("provenance", built).stdout, `{"b":1}`)
		equal(t, s.kinds(built), "SBOM+PROVENANCE SIGNATURE")
		s.imgmeta("referrers", built).exits(t, 0, "buildkit", "linux/amd64")
		s.imgmeta("sbom", built, "--platform=linux/arm64").exits(t, notFound)
		lone := rig.Image{Reference: image.Repository() + "@" + amd64}
		s.imgmeta("sbom", lone).exits(t, notFound, "ask about the index")
		s.imgmeta("sbom", lone, "--platform=linux/arm64").exits(t, notFound, "PLATFORM_NOT_FOUND")
	}
}

func TestAPlatformThatTheRegistryLacksHidesNoOtherAttachment(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	image := s.push("app:v1")
	s.Sign(image, s.sigstore.Keyed())
	s.missing.Store(new(s.Platform(image, "arm64").Digest))
	equal(t, s.kinds(image), "SIGNATURE")
}

func TestAStatementAboutAnotherImageIsNotReturned(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	signer, image := s.sigstore.Keyed(), s.push("app:v1")
	foreign := sbomAbout(s.push("app:other").Digest)
	built := s.withBuildKit(image, false, foreign)
	s.AttachBundle(built, signer, foreign)
	s.PutTagged(built, ".att", signer.Att(foreign), signer.Att(sbomAbout(s.Platform(image, "arm64").Digest)))
	s.imgmeta("sbom", built).exits(t, notFound, "about another image")

	// Nor is a plain referrer of another, which someone has listed under this one's tag.
	s.Attach(image, spdxType, nil, sigstore.Layer{MediaType: spdxType, Content: "{}"})
	s.PutIndex(built, built.AttachmentTag(""), s.Entries(image, image.AttachmentTag(""))...)
	s.imgmeta("sbom", built).exits(t, notFound)
}

func TestTheNewestDocumentOfTheTypeAndSignerIsChosen(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	ours, theirs, image := s.sigstore.Keyless(identity, issuer), s.sigstore.Keyed(), s.push("app:v1")
	s.AttachBundle(image, ours, sigstore.Statement(image.Digest, sigstore.SPDX+"/v2.3", "1"))
	s.AttachBundle(image, theirs, sigstore.Statement(image.Digest, sigstore.CycloneDX, "2"))
	s.Attach(image, spdxType, nil, sigstore.Layer{MediaType: spdxType, Content: "3"})
	s.PutTagged(image, ".sbom", sigstore.Layer{MediaType: spdxType, Content: "0"})
	equal(t, s.imgmeta("sbom", image).stdout, "3")
	equal(t, s.imgmeta("sbom", image, "--type=cyclonedx").stdout, "2")
	equal(t, s.imgmeta("sbom", image, s.identityFlags()...).stdout, "1")
	equal(t, s.imgmeta("sbom", image, "--trust-policy="+s.policy(s.rule("*", theirs))).stdout, "2")
	equal(t, s.ask(s.serve("--trust-policy="+s.policy(s.rule("*", theirs))), "sbom", image, "--signed").stdout, "2")
	refused := s.imgmeta("sbom", image, append(s.keyFlags(theirs), "--type=spdx")...)
	refused.exits(t, notVerified, "NOT_SIGNED")
	equal(t, refused.stdout, "")

	outage := "/blobs/"
	s.failing.Store(&outage)
	s.imgmeta("sbom", image).exits(t, couldNotTell)
}

func TestEachDocumentIsReadAloneUpTo64MiBWithinTheMemoryLimit(t *testing.T) {
	s := siteOf(t, rig.StartRegistryOnDisk(t))
	d := s.serve("--memory-limit=256MiB", "--registry-timeout=30s")
	padded := func(mebibytes int) string { return `{"a":"` + strings.Repeat("x", mebibytes<<20-8) + `"}` }
	image := s.push("app:v1")
	amd64 := s.Platform(image, "amd64").Digest
	built := s.withBuildKit(image, false, sigstore.Statement(amd64, sigstore.SPDX, padded(64)), sigstore.Statement(amd64, sigstore.Provenance, "{}"))
	read := s.ask(d, "sbom", built)
	equal(t, read.stderr, "")
	equal(t, read.stdout == padded(64), true)

	s.Attach(image, spdxType, nil, sigstore.Layer{MediaType: spdxType, Content: padded(64) + " "})
	blobs := "/blobs/sha256:"
	equal(t, s.ask(d, "provenance", built).stdout, "{}")
	s.ask(d, "get", image).exits(t, 0)
	s.failing.Store(&blobs)
	s.ask(d, "sbom", image).exits(t, 1, "TOO_LARGE", "64")
}
