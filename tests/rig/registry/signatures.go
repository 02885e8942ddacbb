package registry

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"imgmeta.example/rig/sigstore"
)

// referrersKey is where the list of a digest's referrers is kept among a repository's objects.
func referrersKey(digest string) string { return "referrers/" + digest }

// PushBundle attaches a signature as cosign 3 does, in place of the image's other referrers.
func (r *Registry) PushBundle(image *Image, signer sigstore.Signer) {
	bundle := signer.Bundle(sigstore.Statement(image.Digest, sigstore.Signature, "{}"))
	signature := &Image{Repository: image.Repository, Tag: "signatures", objects: map[string]object{}}
	annotations := fields{"dev.sigstore.bundle.predicateType": sigstore.Signature}
	entry := signature.add(manifestType, fields{
		"schemaVersion": 2, "mediaType": manifestType, "artifactType": sigstore.BundleType, "annotations": annotations,
		"config":  signature.add("application/vnd.oci.empty.v1+json", fields{}),
		"layers":  []fields{signature.addLayer(bundle)},
		"subject": fields{"mediaType": indexType, "digest": image.Digest, "size": len(image.objects[image.Digest].body)},
	})
	entry["artifactType"], entry["annotations"] = sigstore.BundleType, annotations
	signature.Digest = signature.add(indexType, fields{"schemaVersion": 2, "mediaType": indexType, "manifests": []fields{entry}})["digest"].(string)
	signature.objects[referrersKey(image.Digest)] = signature.objects[signature.Digest]
	r.Push(signature)
}

// PushSig attaches a signature under cosign's older tag.
func (r *Registry) PushSig(image *Image, signer sigstore.Signer) {
	signature := &Image{Repository: image.Repository, Tag: strings.Replace(image.Digest, ":", "-", 1) + ".sig", objects: map[string]object{}}
	signature.Digest = signature.add(manifestType, fields{
		"schemaVersion": 2, "mediaType": manifestType, "config": signature.add(configType, fields{}),
		"layers": []fields{signature.addLayer(signer.Sig(image.Digest))},
	})["digest"].(string)
	r.Push(signature)
}

func (i *Image) addLayer(layer sigstore.Layer) fields {
	digest := fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(layer.Content)))
	i.objects[digest] = object{layer.MediaType, []byte(layer.Content)}
	return fields{"mediaType": layer.MediaType, "digest": digest, "size": len(layer.Content), "annotations": layer.Annotations}
}
