package imgmeta

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// Option configures [New].
type Option func(*settings)

// WithTLS verifies the daemon against the PEM roots in caFile, or against the system's if caFile
// is empty. The file is read again for each connection.
func WithTLS(caFile string) Option {
	return func(s *settings) { s.tls, s.caFile = true, caFile }
}

// WithTokenFile authenticates with a ServiceAccount token. The file is read again for each call,
// so it follows the kubelet's rotation. It needs [WithTLS].
func WithTokenFile(path string) Option {
	return func(s *settings) { s.token = tokenFile(path) }
}

// WithClientCertificate authenticates with a certificate. The files are read again for each
// connection. It needs [WithTLS].
func WithClientCertificate(certFile, keyFile string) Option {
	return func(s *settings) { s.certFile, s.keyFile = certFile, keyFile }
}

// WithLogger names the logger that is told when a watch reconnects, in place of [slog.Default].
func WithLogger(logger *slog.Logger) Option {
	return func(s *settings) { s.logger = logger }
}

// WithDialOptions adds gRPC options, such as a stats handler. They override the client's own.
func WithDialOptions(options ...grpc.DialOption) Option {
	return func(s *settings) { s.dial = append(s.dial, options...) }
}

type settings struct {
	tls                       bool
	caFile, certFile, keyFile string
	token                     tokenFile
	logger                    *slog.Logger
	dial                      []grpc.DialOption
}

// security reads every file once, so that a wrong path fails at start and not on the first call.
func (s *settings) security() ([]grpc.DialOption, error) {
	if !s.tls {
		if s.token != "" || s.certFile != "" {
			return nil, errors.New("caller authentication needs WithTLS")
		}
		return []grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials())}, nil
	}
	current, err := s.loadTLS()
	if err != nil {
		return nil, err
	}
	options := []grpc.DialOption{grpc.WithTransportCredentials(reloadingTLS{current, s.loadTLS})}
	if s.token != "" {
		if _, err := s.token.read(); err != nil {
			return nil, err
		}
		options = append(options, grpc.WithPerRPCCredentials(s.token))
	}
	return options, nil
}

func (s *settings) loadTLS() (credentials.TransportCredentials, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if s.caFile != "" {
		roots, err := os.ReadFile(s.caFile)
		if err != nil {
			return nil, fmt.Errorf("reading the CA: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(roots) {
			return nil, fmt.Errorf("%s holds no PEM certificate", s.caFile)
		}
	}
	if s.certFile != "" {
		pair, err := tls.LoadX509KeyPair(s.certFile, s.keyFile)
		if err != nil {
			return nil, fmt.Errorf("reading the client certificate: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return credentials.NewTLS(config), nil
}

// reloadingTLS makes each handshake with what is on disk at that moment.
type reloadingTLS struct {
	credentials.TransportCredentials
	load func() (credentials.TransportCredentials, error)
}

func (r reloadingTLS) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	current, err := r.load()
	if err != nil {
		return nil, nil, err
	}
	return current.ClientHandshake(ctx, authority, conn)
}

func (r reloadingTLS) Clone() credentials.TransportCredentials { return r }

type tokenFile string

func (path tokenFile) read() (string, error) {
	content, err := os.ReadFile(string(path))
	if err != nil {
		return "", fmt.Errorf("reading the token: %w", err)
	}
	token := strings.TrimSpace(string(content))
	if token == "" {
		return "", fmt.Errorf("%s holds no token", path)
	}
	return token, nil
}

func (path tokenFile) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	token, err := path.read()
	if err != nil {
		return nil, err
	}
	return map[string]string{"authorization": "Bearer " + token}, nil
}

func (tokenFile) RequireTransportSecurity() bool { return true }
