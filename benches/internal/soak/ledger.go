package soak

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/rig/registry"
)

// The daemon's settings, shortened so that everything expires many times in a run.
const (
	ttl         = 15 * time.Second
	maxStale    = time.Minute
	secretTTL   = 5 * time.Second
	negativeTTL = 2 * time.Second
)

const (
	// slack covers the time between an event and the daemon's record of it.
	slack = 3 * time.Second
	// recovery is how long the daemon may take to find that a registry or the API server is back.
	recovery = 10 * time.Second
)

// ledger is the record of what really happened, against which every answer is judged.
type ledger struct {
	mu sync.Mutex
	// logins holds the history of each namespace's pull secret.
	logins map[string][]login
	events map[subject][]event
	faults []time.Time
	// outages are the API server's, and restarts the daemon's.
	outages, restarts []span
	// firstLists last until a restarted daemon has listed the cluster.
	firstLists []span
	// proofs holds when the registry last confirmed each config that the daemon gave out.
	proofs map[proof]time.Time
	// answered holds when each namespace last asked for a config and got it.
	answered map[string]time.Time
	// pushes holds when each repository:tag last moved.
	pushes map[string]time.Time
}

// span has a zero until while it lasts.
type span struct{ from, until time.Time }

func (s span) overlaps(from, until time.Time) bool {
	return !s.from.After(until) && (s.until.IsZero() || !s.until.Before(from))
}

type login struct {
	span
	user string
}

type subject struct{ user, repository string }

type event struct {
	registry.Event
	at time.Time
}

// question is one look-up.
type question struct {
	// Either the namespace whose pull secret applies, or the user of an inline login.
	namespace, user string
	repository, tag string
	maxAge          time.Duration
	start, end      time.Time
}

func newLedger() *ledger {
	return &ledger{
		logins: map[string][]login{}, events: map[subject][]event{},
		proofs: map[proof]time.Time{}, answered: map[string]time.Time{}, pushes: map[string]time.Time{},
	}
}

func (l *ledger) noteEvent(e registry.Event, at time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	key := subject{e.User, e.Repository}
	l.events[key] = append(l.events[key], event{e, at})
}

func (l *ledger) noteFault(at time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.faults = append(l.faults, at)
}

// beginLogin is called before a Secret is written, and the function that it returns afterwards.
// In between, the namespace may hold either login.
func (l *ledger) beginLogin(namespace, user string, at time.Time) (written func(at time.Time)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	previous := len(l.logins[namespace]) - 1
	l.logins[namespace] = append(l.logins[namespace], login{span{from: at}, user})
	return func(at time.Time) {
		l.mu.Lock()
		defer l.mu.Unlock()
		if previous >= 0 {
			l.logins[namespace][previous].until = at
		}
	}
}

// begin adds a span to one of the ledger's own lists.
func (l *ledger) begin(spans *[]span, at time.Time) (ended func(at time.Time)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := len(*spans)
	*spans = append(*spans, span{from: at})
	return func(at time.Time) {
		l.mu.Lock()
		defer l.mu.Unlock()
		(*spans)[i].until = at
	}
}

// judgeAnswer passes an answer only if the registry recently gave the same one to a login that
// the caller holds. same compares the answer with what the registry sent.
func (l *ledger) judgeAnswer(q question, provenance *pb.Provenance, same func(registry.Event) bool) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	age := q.maxAge
	if provenance.GetCache() == pb.CacheStatus_CACHE_STATUS_STALE {
		if !l.registryFailed(q) {
			return errors.New("stale, though the registry was well")
		}
		age = maxStale
	}
	secretAge := secretTTL
	if len(provenance.GetWarnings()) > 0 && l.clusterFailed(q) {
		secretAge = maxStale
	}
	if !l.happened(q, secretAge, age, same) {
		return fmt.Errorf("the registry did not give this answer to this caller's login within %s", age)
	}
	return nil
}

// judgeFailure passes a failure only if what it reports did happen.
func (l *ledger) judgeFailure(q question, reason string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var excused bool
	switch reason {
	case "CREDENTIALS_REJECTED":
		secretAge := secretTTL
		if l.clusterFailed(q) {
			secretAge = maxStale
		}
		excused = l.happened(q, secretAge, negativeTTL, func(e registry.Event) bool { return e.Refused })
	case "REGISTRY_UNAVAILABLE", "RATE_LIMITED", "DIGEST_MISMATCH":
		excused = l.registryFailed(q)
	case "CLUSTER_UNAVAILABLE":
		excused = l.clusterFailed(q)
	}
	if !excused {
		return errors.New("nothing that happened explains this failure")
	}
	return nil
}

// everTold reports whether the registry has at any time given a namespace this digest.
func (l *ledger) everTold(namespace, repository, digest string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.ContainsFunc(l.logins[namespace], func(held login) bool {
		return slices.ContainsFunc(l.events[subject{held.user, repository}], func(e event) bool {
			return e.Image != nil && e.Image.Digest == digest
		})
	})
}

// usersOf returns the logins that the caller held at most secretAge ago.
func (l *ledger) usersOf(q question, secretAge time.Duration) (users []string) {
	if q.user != "" {
		users = append(users, q.user)
	}
	for _, held := range l.logins[q.namespace] {
		if held.overlaps(q.start.Add(-secretAge-slack), q.end) {
			users = append(users, held.user)
		}
	}
	return users
}

// happened looks for an event at most age old, under a login that was held at most secretAge ago.
func (l *ledger) happened(q question, secretAge, age time.Duration, matches func(registry.Event) bool) bool {
	for _, user := range l.usersOf(q, secretAge) {
		for _, e := range slices.Backward(l.events[subject{user, q.repository}]) {
			if e.at.Before(q.start.Add(-age - slack)) {
				break
			}
			if !e.at.After(q.end) && matches(e.Event) {
				return true
			}
		}
	}
	return false
}

// cutOff reports whether a call failed only because the daemon was restarting.
func (l *ledger) cutOff(q question, reason string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Contains([]string{"SHUTTING_DOWN", "Unavailable", "Canceled"}, reason) &&
		slices.ContainsFunc(l.restarts, func(restart span) bool { return restart.overlaps(q.start.Add(-slack), q.end) })
}

// cameBeforeLists reports whether a call needed the workloads, which a restarted daemon was still listing.
func (l *ledger) cameBeforeLists(q question, failure *pb.Failure) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return failure.GetMessage() == "workloads have not been listed yet" &&
		slices.ContainsFunc(l.firstLists, func(list span) bool { return list.overlaps(q.start.Add(-slack), q.end) })
}

func (l *ledger) registryFailed(q question) bool {
	return slices.ContainsFunc(l.faults, func(at time.Time) bool {
		return span{at, at}.overlaps(q.start.Add(-recovery), q.end)
	})
}

func (l *ledger) clusterFailed(q question) bool {
	return slices.ContainsFunc(l.outages, func(outage span) bool { return outage.overlaps(q.start.Add(-recovery), q.end) })
}
