package rig

import (
	"encoding/json"
	"io"
	"net/http"
	"strings"

	"imgmeta.example/rig/sigstore"
)

const emptyType = "application/vnd.oci.empty.v1+json"

// Repository is the image's name with no tag.
func (i Image) Repository() string { return i.Reference[:strings.LastIndexByte(i.Reference, ':')] }

// AttachmentTag is the tag "sha256-HEX" with this suffix.
func (i Image) AttachmentTag(suffix string) string {
	return strings.Replace(i.Digest, ":", "-", 1) + suffix
}

// Platform is the same image, with the digest of one architecture's manifest.
func (r *Registry) Platform(image Image, architecture string) Image {
	r.t.Helper()
	for _, entry := range r.Entries(image, image.Digest) {
		if entry["platform"].(Map)["architecture"] == architecture {
			return Image{image.Reference, entry["digest"].(string)}
		}
	}
	r.t.Fatalf("%s has no %s", image.Reference, architecture)
	return Image{}
}

// Entries are those of an index in the image's repository. One that is missing has none.
func (r *Registry) Entries(image Image, reference string) []Map {
	request := Must(http.NewRequest("GET", r.base(image)+"/manifests/"+reference, nil))
	request.SetBasicAuth(user, password)
	request.Header.Set("Accept", indexType)
	request.Close = true
	response := Must(r.CA.Client().Do(request))
	defer response.Body.Close()
	var index struct{ Manifests []Map }
	check(json.Unmarshal(Must(io.ReadAll(response.Body)), &index))
	return index.Manifests
}

// PutIndex stores an index in the image's repository, and returns it as an image.
func (r *Registry) PutIndex(image Image, tag string, entries ...Map) Image {
	r.t.Helper()
	index := JSON(Map{"schemaVersion": 2, "mediaType": indexType, "manifests": append([]Map{}, entries...)})
	r.send("PUT", r.base(image)+"/manifests/"+tag, indexType, index)
	return Image{image.Repository() + ":" + tag, digest(index)}
}

// PutTagged stores layers under one of cosign's tags, such as ".sig", in place of what was there.
func (r *Registry) PutTagged(image Image, suffix string, layers ...sigstore.Layer) {
	r.t.Helper()
	r.PutManifest(image, image.AttachmentTag(suffix), Map{}, layers...)
}

// Attach stores a referrer of the image, and adds it to the fallback tag's index.
func (r *Registry) Attach(image Image, artifactType string, annotations Map, layers ...sigstore.Layer) {
	r.t.Helper()
	subject := Map{"mediaType": indexType, "digest": image.Digest, "size": 1}
	entry := r.PutManifest(image, "", Map{"artifactType": artifactType, "subject": subject, "annotations": annotations}, layers...)
	entry["artifactType"] = artifactType
	r.PutIndex(image, image.AttachmentTag(""), append(r.Entries(image, image.AttachmentTag("")), entry)...)
}

// AttachBundle signs a statement, and attaches it as cosign 3 does.
func (r *Registry) AttachBundle(image Image, signer sigstore.Signer, statement string) {
	r.t.Helper()
	annotations := Map{"dev.sigstore.bundle.content": "dsse-envelope", "dev.sigstore.bundle.predicateType": sigstore.PredicateTypeOf(statement)}
	r.Attach(image, sigstore.BundleType, annotations, signer.Bundle(statement))
}

// Sign attaches a plain signature as cosign 3 does.
func (r *Registry) Sign(image Image, signer sigstore.Signer) {
	r.t.Helper()
	r.AttachBundle(image, signer, sigstore.Statement(image.Digest, sigstore.Signature, "{}"))
}

// PutManifest stores a manifest with these fields in the image's repository, and returns its descriptor.
// The tag may be empty. Without an artifactType it has an image's config, as cosign's and BuildKit's have.
func (r *Registry) PutManifest(image Image, tag string, fields Map, layers ...sigstore.Layer) Map {
	r.t.Helper()
	upload := func(mediaType, blob string) Map {
		location := r.send("POST", r.base(image)+"/blobs/uploads/", "", "").Header.Get("Location")
		r.send("PUT", location+"&digest="+digest(blob), "application/octet-stream", blob)
		return descriptor(mediaType, blob)
	}
	described := []Map{}
	for _, layer := range layers {
		one := upload(layer.MediaType, layer.Content)
		one["annotations"] = layer.Annotations
		described = append(described, one)
	}
	configType := emptyType
	if fields["artifactType"] == nil {
		configType = "application/vnd.oci.image.config.v1+json"
	}
	fields["schemaVersion"], fields["mediaType"] = 2, manifestType
	fields["config"], fields["layers"] = upload(configType, "{}"), described
	manifest := JSON(fields)
	if tag == "" {
		tag = digest(manifest)
	}
	r.send("PUT", r.base(image)+"/manifests/"+tag, manifestType, manifest)
	return descriptor(manifestType, manifest)
}

// base ignores the image's host, which may be that of a proxy in front of this registry.
func (r *Registry) base(image Image) string {
	_, path, _ := strings.Cut(image.Repository(), "/")
	return "https://" + r.Host + "/v2/" + path
}
