package sigstore

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"strings"
	"time"
)

// Media and predicate types.
const (
	BundleType    = "application/vnd.dev.sigstore.bundle.v0.3+json"
	StatementType = "application/vnd.in-toto+json"

	Signature  = "https://sigstore.dev/cosign/sign/v1"
	SPDX       = "https://spdx.dev/Document"
	CycloneDX  = "https://cyclonedx.org/bom"
	Provenance = "https://slsa.dev/provenance/v1"
)

// Signer signs in each of cosign's forms. Change a copy's fields to make a signature that is wrong.
type Signer struct {
	// Log is whose Rekor the signatures are uploaded to. Nil uploads none.
	Log *Instance
	// At is when Rekor takes them.
	At time.Time
	// Alter changes a payload once it has been signed.
	Alter func(payload string) string

	key                   key
	certificate, unlogged *x509.Certificate
}

// Layer is one layer of an attachment.
type Layer struct {
	MediaType, Content string
	Annotations        map[string]string
}

// Statement is an in-toto statement about a digest. The predicate is JSON.
func Statement(digest, predicateType, predicate string) string {
	return encode(fields{
		"_type": "https://in-toto.io/Statement/v1", "predicateType": predicateType, "predicate": json.RawMessage(predicate),
		"subject": []fields{{"name": "image", "digest": fields{"sha256": strings.TrimPrefix(digest, "sha256:")}}},
	})
}

// PublicKey is in PEM.
func (s Signer) PublicKey() string { return pemOf("PUBLIC KEY", s.key.der()) }

// WithoutSCT is the same signer, with a certificate that is in no transparency log.
func (s Signer) WithoutSCT() Signer {
	s.certificate = s.unlogged
	return s
}

// WithCertificateOf is this signer's key beside another's certificate.
func (s Signer) WithCertificateOf(other Signer) Signer {
	s.certificate = other.certificate
	return s
}

// Sig is a layer for the tag sha256-HEX.sig.
func (s Signer) Sig(digest string) Layer {
	payload := encode(fields{"optional": nil, "critical": fields{
		"type": "cosign container image signature", "identity": fields{"docker-reference": "image"},
		"image": fields{"docker-manifest-digest": digest},
	}})
	signature := s.key.sign([]byte(payload))
	annotations := s.annotations("hashedrekord", fields{
		"data":      fields{"hash": hashOf(payload)},
		"signature": fields{"content": signature, "publicKey": fields{"content": s.verifier()}},
	})
	annotations["dev.cosignproject.cosign/signature"] = base64Of(signature)
	return Layer{"application/vnd.dev.cosign.simplesigning.v1+json", s.altered(payload), annotations}
}

// Att is a layer for the tag sha256-HEX.att.
func (s Signer) Att(statement string) Layer {
	envelope, spec := s.envelope(statement)
	annotations := s.annotations("dsse", spec)
	annotations["dev.cosignproject.cosign/signature"] = ""
	annotations["predicateType"] = PredicateTypeOf(statement)
	return Layer{"application/vnd.dsse.envelope.v1+json", encode(envelope), annotations}
}

// Bundle is the layer of a referrer.
func (s Signer) Bundle(statement string) Layer {
	envelope, spec := s.envelope(statement)
	material := fields{"publicKey": fields{"hint": base64Of(s.key.id())}}
	if s.certificate != nil {
		material = fields{"certificate": fields{"rawBytes": s.certificate.Raw}}
	}
	if s.Log != nil {
		material["tlogEntries"] = []fields{s.Log.inBundle(s.Log.upload("dsse", spec, s.At))}
	}
	return Layer{MediaType: BundleType, Content: encode(fields{"mediaType": BundleType, "verificationMaterial": material, "dsseEnvelope": envelope})}
}

// PredicateTypeOf reads it from a statement.
func PredicateTypeOf(statement string) string {
	var parsed struct{ PredicateType string }
	must(0, json.Unmarshal([]byte(statement), &parsed))
	return parsed.PredicateType
}

// envelope also gives what Rekor records of it.
func (s Signer) envelope(statement string) (envelope, spec fields) {
	signature := s.key.sign(fmt.Appendf(nil, "DSSEv1 %d %s %d %s", len(StatementType), StatementType, len(statement), statement))
	of := func(payload string) fields {
		return fields{"payloadType": StatementType, "payload": []byte(payload), "signatures": []fields{{"sig": signature}}}
	}
	return of(s.altered(statement)), fields{
		"envelopeHash": hashOf(encode(of(statement))), "payloadHash": hashOf(statement),
		"signatures": []fields{{"signature": signature, "verifier": s.verifier()}},
	}
}

// annotations hold the older forms' certificate and log entry.
func (s Signer) annotations(kind string, spec fields) map[string]string {
	annotations := map[string]string{}
	if s.certificate != nil {
		annotations["dev.sigstore.cosign/certificate"] = string(s.verifier())
	}
	if s.Log != nil {
		e := s.Log.upload(kind, spec, s.At)
		annotations["dev.sigstore.cosign/bundle"] = encode(fields{"SignedEntryTimestamp": e.promise, "Payload": e.payload})
	}
	return annotations
}

func (s Signer) verifier() []byte {
	if s.certificate != nil {
		return []byte(pemOf("CERTIFICATE", s.certificate.Raw))
	}
	return []byte(s.PublicKey())
}

func (s Signer) altered(payload string) string {
	if s.Alter == nil {
		return payload
	}
	return s.Alter(payload)
}

func hashOf(content string) fields {
	return fields{"algorithm": "sha256", "value": fmt.Sprintf("%x", sha256.Sum256([]byte(content)))}
}

func pemOf(kind string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
}

func base64Of(content []byte) string { return base64.StdEncoding.EncodeToString(content) }
