// Command sidekick does, in images that have no shell, what the tests of the charts need done there.
//
//	sidekick install PATH       copy this program
//	sidekick exec COMMAND...    add a "+" to WRAPPED, and become COMMAND
//	sidekick plugin HOST LOGIN  answer as a kubelet credential plugin
//	sidekick stop               ask the container's main process to end
//	sidekick wait               run until killed
package main

import (
	"encoding/json"
	"log"
	"os"
	"strings"
	"syscall"
	"time"
)

func main() {
	if err := run(os.Args[1], os.Args[2:]); err != nil {
		log.Fatal(err)
	}
}

func run(verb string, args []string) error {
	switch verb {
	case "install":
		program, err := os.ReadFile("/proc/self/exe")
		if err != nil {
			return err
		}
		return os.WriteFile(args[0], program, 0o755)
	case "exec":
		os.Setenv("WRAPPED", os.Getenv("WRAPPED")+"+")
		return syscall.Exec(args[0], args, os.Environ())
	case "plugin":
		user, password, _ := strings.Cut(args[1], ":")
		return json.NewEncoder(os.Stdout).Encode(map[string]any{
			"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
			"auth": map[string]any{args[0]: map[string]string{"username": user, "password": password}},
		})
	case "wait":
		for {
			time.Sleep(time.Hour)
		}
	case "stop":
		return syscall.Kill(1, syscall.SIGTERM)
	}
	return os.ErrInvalid
}
