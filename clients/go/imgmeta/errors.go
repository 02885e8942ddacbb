package imgmeta

import (
	"context"
	"errors"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"imgmeta.example/client/imgmetav1"
)

// Reason is the stable cause of a failure, and a target for [errors.Is]. A newer daemon may give
// reasons that are not listed here.
type Reason string

func (r Reason) Error() string { return string(r) }

// Failures that a retry will not mend.
const (
	ErrInvalidReference     Reason = "INVALID_REFERENCE"
	ErrInvalidRequest       Reason = "INVALID_REQUEST"
	ErrImageNotFound        Reason = "IMAGE_NOT_FOUND"
	ErrPlatformNotFound     Reason = "PLATFORM_NOT_FOUND"
	ErrWorkloadNotFound     Reason = "WORKLOAD_NOT_FOUND"
	ErrNoMatchingTag        Reason = "NO_MATCHING_TAG"
	ErrAttachmentNotFound   Reason = "ATTACHMENT_NOT_FOUND"
	ErrNotSigned            Reason = "NOT_SIGNED"
	ErrNoTrustRule          Reason = "NO_TRUST_RULE"
	ErrCredentialsRejected  Reason = "CREDENTIALS_REJECTED"
	ErrNamespaceNotAllowed  Reason = "NAMESPACE_NOT_ALLOWED"
	ErrRegistryNotAllowed   Reason = "REGISTRY_NOT_ALLOWED"
	ErrCallerUnknown        Reason = "CALLER_UNKNOWN"
	ErrMalformedCredentials Reason = "MALFORMED_CREDENTIALS"
	ErrSecretUnreadable     Reason = "SECRET_UNREADABLE"
	ErrNoCluster            Reason = "NO_CLUSTER"
	ErrNotAnImage           Reason = "NOT_AN_IMAGE"
	ErrImageBlocked         Reason = "IMAGE_BLOCKED"
	ErrRunsAsRoot           Reason = "RUNS_AS_ROOT"
	ErrTLSFailed            Reason = "TLS_FAILED"
	ErrTooLarge             Reason = "TOO_LARGE"
	ErrDigestMismatch       Reason = "DIGEST_MISMATCH"
	// ErrUncertain is the client's own reason: see [Container.Certain].
	ErrUncertain Reason = "UNCERTAIN"
)

// Failures that may pass: see [Retryable].
const (
	ErrRegistryUnavailable Reason = "REGISTRY_UNAVAILABLE"
	ErrClusterUnavailable  Reason = "CLUSTER_UNAVAILABLE"
	ErrProviderFailed      Reason = "PROVIDER_FAILED"
	ErrRateLimited         Reason = "RATE_LIMITED"
	ErrOverloaded          Reason = "OVERLOADED"
	ErrShuttingDown        Reason = "SHUTTING_DOWN"
	// ErrDaemonUnreachable is the client's own reason: it has no connection to the daemon.
	ErrDaemonUnreachable Reason = "DAEMON_UNREACHABLE"
)

// Error is a failed call, or one container's failure in [Client.ResolvePod].
//
// [errors.Is] matches it against its Reason. A call that its context ended matches
// [context.Canceled] or [context.DeadlineExceeded].
type Error struct {
	// Reason is empty when gRPC itself failed the call.
	Reason Reason
	// Message says what was tried. It never holds a credential.
	Message string
	// RetryAfter is the wait that the daemon asked for, or zero.
	RetryAfter time.Duration

	status *status.Status
}

func (e *Error) Error() string {
	if e.Reason == "" {
		return "imgmeta: " + e.GRPCStatus().Code().String() + ": " + e.Message
	}
	return "imgmeta: " + string(e.Reason) + ": " + e.Message
}

func (e *Error) Unwrap() error {
	switch {
	case e.Reason != "":
		return e.Reason
	case e.status.Code() == codes.Canceled:
		return context.Canceled
	case e.status.Code() == codes.DeadlineExceeded:
		return context.DeadlineExceeded
	}
	return nil
}

// GRPCStatus lets [status.Code] see the call's code or, for a container's failure, the code that a
// call of its own would have had.
func (e *Error) GRPCStatus() *status.Status {
	if e.status == nil {
		return status.New(codes.Unknown, e.Message)
	}
	return e.status
}

// Retryable reports whether the same call may succeed later with nothing changed by the caller.
func Retryable(err error) bool {
	var failure *Error
	if !errors.As(err, &failure) {
		return false
	}
	switch failure.Reason {
	case ErrRegistryUnavailable, ErrClusterUnavailable, ErrProviderFailed, ErrRateLimited, ErrOverloaded,
		ErrShuttingDown, ErrDaemonUnreachable:
		return true
	}
	code := failure.status.Code()
	return code == codes.Unavailable || code == codes.DeadlineExceeded
}

// FromFailure makes an [*Error] of a failure inside a reply, such as a binding's. Nil stays nil.
func FromFailure(failure *imgmetav1.Failure) error {
	if failure == nil {
		return nil
	}
	err := &Error{
		Reason:     Reason(failure.GetReason()),
		Message:    failure.GetMessage(),
		RetryAfter: failure.GetRetryDelay().AsDuration(),
	}
	// A failure that a test made by hand may have no code, which must not read as OK.
	if code := codes.Code(failure.GetCode()); code != codes.OK {
		err.status = status.New(code, err.Message)
	}
	return err
}

// fromStatus leaves alone what is no gRPC status: nil, and io.EOF at the end of a stream.
func fromStatus(err error) error {
	s, ok := status.FromError(err)
	if err == nil || !ok {
		return err
	}
	failure := &Error{Message: s.Message(), status: s}
	for _, detail := range s.Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			if detail.GetDomain() == "imgmeta" {
				failure.Reason = Reason(detail.GetReason())
			}
		case *errdetails.RetryInfo:
			failure.RetryAfter = detail.GetRetryDelay().AsDuration()
		}
	}
	if failure.Reason == "" && s.Code() == codes.Unavailable {
		failure.Reason = ErrDaemonUnreachable
	}
	return failure
}
