// Command webhook is a small secret injector. Like the large ones, it puts its own program in front
// of a container's command, and so has to know what that command is.
//
//	webhook serve          answer the API server
//	webhook install PATH   as an init container: copy this program into the pod
//	webhook exec CMD...    in each container: fill in the environment, then become CMD
package main

import (
	"context"
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"imgmeta.example/client/imgmeta"
)

func main() {
	err := errors.New("usage: webhook serve [FLAGS] | install PATH | exec COMMAND...")
	switch args := os.Args[1:]; {
	case len(args) >= 1 && args[0] == "serve":
		err = serve(args[1:])
	case len(args) == 2 && args[0] == "install":
		err = install(args[1])
	case len(args) >= 2 && args[0] == "exec":
		err = become(args[1:])
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "webhook:", err)
		os.Exit(1)
	}
}

func serve(args []string) error {
	flags := flag.NewFlagSet("serve", flag.ExitOnError)
	listen := flags.String("listen", ":8443", "HTTPS `address`")
	certFile := flags.String("tls-cert-file", "", "serving certificate")
	keyFile := flags.String("tls-key-file", "", "its key")
	address := flags.String("imgmeta", "127.0.0.1:50051", "the daemon's `address`")
	image := flags.String("wrapper-image", "", "this program's `image`, which pods copy it from")
	delay := flags.Duration("shutdown-delay", 0, "how long to keep serving after SIGTERM")
	flags.Parse(args)
	if *image == "" {
		return errors.New("--wrapper-image is required")
	}
	slog.SetDefault(slog.New(slog.NewJSONHandler(os.Stderr, nil)))

	// Read for each handshake, so that a renewed certificate needs no restart.
	certificate := func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(*certFile, *keyFile)
		return &pair, err
	}
	if _, err := certificate(nil); err != nil {
		return err
	}

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	client, err := imgmeta.New(*address)
	if err != nil {
		return err
	}
	defer client.Close()
	if err := client.WaitReady(ctx); err != nil {
		return err
	}

	routes := http.NewServeMux()
	in := &injector{images: client, wrapperImage: *image}
	routes.Handle("POST /mutate", reviewer(in.mutate))
	routes.Handle("POST /validate", reviewer(in.validate))
	routes.HandleFunc("GET /healthz", func(http.ResponseWriter, *http.Request) {})
	server := &http.Server{
		Handler:     routes,
		TLSConfig:   &tls.Config{GetCertificate: certificate},
		ReadTimeout: 30 * time.Second,
	}
	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		return err
	}
	slog.Info("listening", "server", "webhook", "address", listener.Addr().String())

	failed := make(chan error, 1)
	go func() { failed <- server.ServeTLS(listener, "", "") }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	// The API server keeps calling until it has seen the endpoint go.
	time.Sleep(*delay)
	return server.Shutdown(context.Background())
}
