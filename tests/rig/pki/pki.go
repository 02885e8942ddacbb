// Package pki makes certificates that last a day.
package pki

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"net/http"
	"time"
)

// Certificate is a certificate and its key, as PEM.
type Certificate struct {
	Cert, Key string
	parsed    *x509.Certificate
	key       *ecdsa.PrivateKey
}

// NewCA makes a self-signed root.
func NewCA() *Certificate {
	root := &x509.Certificate{Subject: pkix.Name{CommonName: "test CA"}, IsCA: true, KeyUsage: x509.KeyUsageCertSign}
	return sign(root, nil)
}

// Issue signs a certificate for a client of this name, and for a server of this name or on 127.0.0.1.
func (ca *Certificate) Issue(name string) *Certificate {
	return sign(&x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		DNSNames:    []string{name},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, ca)
}

func sign(template *x509.Certificate, issuer *Certificate) *Certificate {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	if issuer == nil {
		issuer = &Certificate{parsed: template, key: key}
	}
	template.BasicConstraintsValid = true
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	der := must(x509.CreateCertificate(rand.Reader, template, issuer.parsed, key.Public(), issuer.key))
	return &Certificate{
		Cert:   string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})),
		Key:    string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: must(x509.MarshalECPrivateKey(key))})),
		parsed: must(x509.ParseCertificate(der)),
		key:    key,
	}
}

// Data is the content of a TLS Secret.
func (c *Certificate) Data() map[string]any {
	return map[string]any{"tls.crt": c.Cert, "tls.key": c.Key}
}

// Pool holds this CA alone.
func (ca *Certificate) Pool() *x509.CertPool {
	roots := x509.NewCertPool()
	roots.AddCert(ca.parsed)
	return roots
}

// Client trusts this CA alone.
func (ca *Certificate) Client() *http.Client {
	return &http.Client{Timeout: time.Minute, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: ca.Pool()}}}
}

// must is for calls that fail only on a malformed template.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
