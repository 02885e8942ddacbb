// Package sigstore is a virtual Sigstore: a certificate authority, its transparency log and a Rekor,
// all in memory. It makes what Fulcio and Rekor would, and real cosign accepts the result.
package sigstore

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math/big"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

// CertificateLife is how long a signer's certificate is valid, as with Fulcio.
const CertificateLife = 10 * time.Minute

var (
	oidIssuer   = asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 57264, 1, 1}
	oidIssuerV2 = asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 57264, 1, 8}
	oidSCTList  = asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 11129, 2, 4, 2}
)

type fields = map[string]any

// Instance is one Sigstore. No two trust each other.
type Instance struct {
	since            time.Time
	root, fulcio     *x509.Certificate
	fulcioKey        key
	rekorKey, logKey key
}

// New makes an instance that has been running for a year.
func New() *Instance {
	i := &Instance{since: time.Now().AddDate(-1, 0, 0), fulcioKey: newKey(), rekorKey: newKey(), logKey: newKey()}
	authority := func(name string) *x509.Certificate {
		return &x509.Certificate{
			Subject: pkix.Name{CommonName: name}, NotBefore: i.since, NotAfter: i.since.AddDate(5, 0, 0),
			IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
		}
	}
	rootKey := newKey()
	i.root = issue(authority("root"), rootKey, authority("root"), rootKey)
	intermediate := authority("fulcio")
	intermediate.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageCodeSigning}
	i.fulcio = issue(intermediate, i.fulcioKey, i.root, rootKey)
	return i
}

// TrustedRoot is the JSON that a verifier needs.
func (i *Instance) TrustedRoot() string {
	validity := fields{"start": i.since.UTC().Format(time.RFC3339)}
	log := func(name string, k key) []fields {
		return []fields{{
			"baseUrl": "https://" + name + ".test", "hashAlgorithm": "SHA2_256", "logId": fields{"keyId": k.id()},
			"publicKey": fields{"rawBytes": k.der(), "keyDetails": "PKIX_ECDSA_P256_SHA_256", "validFor": validity},
		}}
	}
	return encode(fields{
		"mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
		"tlogs":     log("rekor", i.rekorKey),
		"ctlogs":    log("ctfe", i.logKey),
		"certificateAuthorities": []fields{{
			"subject": fields{"organization": "test", "commonName": "fulcio"}, "uri": "https://fulcio.test", "validFor": validity,
			"certChain": fields{"certificates": []fields{{"rawBytes": i.fulcio.Raw}, {"rawBytes": i.root.Raw}}},
		}},
	})
}

// Keyless is a signer whose certificate was issued a day ago, and so has long expired, as real ones have.
// The identity is an email address or a URL.
func (i *Instance) Keyless(identity, issuer string) Signer {
	issued := time.Now().Add(-24 * time.Hour).Truncate(time.Second)
	s := Signer{Log: i, At: issued.Add(time.Minute), key: newKey()}
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), NotBefore: issued, NotAfter: issued.Add(CertificateLife),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageCodeSigning},
		ExtraExtensions: []pkix.Extension{
			{Id: oidIssuer, Value: []byte(issuer)},
			{Id: oidIssuerV2, Value: must(asn1.MarshalWithParams(issuer, "utf8"))},
		},
	}
	if strings.Contains(identity, "://") {
		template.URIs = []*url.URL{must(url.Parse(identity))}
	} else {
		template.EmailAddresses = []string{identity}
	}
	s.unlogged = issue(template, s.key, i.fulcio, i.fulcioKey)
	template.ExtraExtensions = append(template.ExtraExtensions, i.certificateTimestamp(s.unlogged, issued))
	s.certificate = issue(template, s.key, i.fulcio, i.fulcioKey)
	return s
}

// Keyed is a signer with a key of its own, who uploads each signature to this instance's Rekor.
func (i *Instance) Keyed() Signer {
	return Signer{Log: i, At: time.Now().Add(-time.Hour), key: newKey()}
}

// certificateTimestamp is the extension that RFC 6962 embeds, in its section 3.3.
func (i *Instance) certificateTimestamp(precertificate *x509.Certificate, at time.Time) pkix.Extension {
	const version, forCertificate, precertificateEntry, sha256Hash, ecdsaSignature = 0, 0, 1, 4, 3
	millis := binary.BigEndian.AppendUint64(nil, uint64(at.UnixMilli()))
	noExtensions := withLength(2, nil)
	signed := slices.Concat([]byte{version, forCertificate}, millis, []byte{0, precertificateEntry},
		i.fulcioKey.id(), withLength(3, precertificate.RawTBSCertificate), noExtensions)
	timestamp := slices.Concat([]byte{version}, i.logKey.id(), millis, noExtensions,
		[]byte{sha256Hash, ecdsaSignature}, withLength(2, i.logKey.sign(signed)))
	return pkix.Extension{Id: oidSCTList, Value: must(asn1.Marshal(withLength(2, withLength(2, timestamp))))}
}

// entry is one record of Rekor's. Each is alone in a tree of its own.
type entry struct {
	kind    string
	body    []byte
	payload fields
	promise []byte
}

func (i *Instance) upload(kind string, spec fields, at time.Time) entry {
	body := []byte(encode(fields{"apiVersion": "0.0.1", "kind": kind, "spec": spec}))
	payload := fields{"body": body, "integratedTime": at.Unix(), "logID": fmt.Sprintf("%x", i.rekorKey.id()), "logIndex": 1}
	return entry{kind, body, payload, i.rekorKey.sign([]byte(encode(payload)))}
}

// inBundle is the entry with its inclusion proof.
func (i *Instance) inBundle(e entry) fields {
	leaf := sha256.Sum256(append([]byte{0}, e.body...))
	note := fmt.Sprintf("rekor.test - 1\n1\n%s\n", base64Of(leaf[:]))
	signature := slices.Concat(i.rekorKey.id()[:4], i.rekorKey.sign([]byte(note)))
	return fields{
		"logIndex": "1", "logId": fields{"keyId": i.rekorKey.id()}, "kindVersion": fields{"kind": e.kind, "version": "0.0.1"},
		"integratedTime":    strconv.FormatInt(e.payload["integratedTime"].(int64), 10),
		"inclusionPromise":  fields{"signedEntryTimestamp": e.promise},
		"canonicalizedBody": e.body,
		"inclusionProof": fields{
			"logIndex": "0", "rootHash": leaf[:], "treeSize": "1",
			"checkpoint": fields{"envelope": note + "\n— rekor.test " + base64Of(signature) + "\n"},
		},
	}
}

type key struct{ *ecdsa.PrivateKey }

func newKey() key { return key{must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))} }

func (k key) der() []byte { return must(x509.MarshalPKIXPublicKey(k.Public())) }

func (k key) id() []byte {
	hash := sha256.Sum256(k.der())
	return hash[:]
}

func (k key) sign(message []byte) []byte {
	hash := sha256.Sum256(message)
	return must(ecdsa.SignASN1(rand.Reader, k.PrivateKey, hash[:]))
}

func issue(template *x509.Certificate, subject key, parent *x509.Certificate, signer key) *x509.Certificate {
	return must(x509.ParseCertificate(must(x509.CreateCertificate(rand.Reader, template, parent, subject.Public(), signer.PrivateKey))))
}

func withLength(width int, content []byte) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(content)))[4-width:], content...)
}

// encode sorts the keys, which is all the canonical form that these documents need.
func encode(value any) string { return string(must(json.Marshal(value))) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
