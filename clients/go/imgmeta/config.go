package imgmeta

import (
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"imgmeta.example/client/imgmetav1"
)

// V1Config converts to go-containerregistry's type. It fills the fields of the OCI image
// specification that describe a container; Docker's own, such as Healthcheck, stay empty.
func V1Config(config *imgmetav1.ImageConfig) *v1.Config {
	return &v1.Config{
		Entrypoint:   config.GetEntrypoint(),
		Cmd:          config.GetCmd(),
		Env:          config.GetEnv(),
		User:         config.GetUser(),
		WorkingDir:   config.GetWorkingDir(),
		Labels:       config.GetLabels(),
		ExposedPorts: setOf(config.GetExposedPorts()),
		Volumes:      setOf(config.GetVolumes()),
		StopSignal:   config.GetStopSignal(),
		ArgsEscaped:  config.GetArgsEscaped(),
	}
}

func setOf(members []string) map[string]struct{} {
	if len(members) == 0 {
		return nil
	}
	set := make(map[string]struct{}, len(members))
	for _, member := range members {
		set[member] = struct{}{}
	}
	return set
}
