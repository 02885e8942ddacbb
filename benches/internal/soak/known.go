package soak

import (
	"maps"
	"slices"
	"time"
)

// proof names one login's access to one tag.
type proof struct {
	subject
	tag string
}

// noteConfig records that the daemon gave a config, which the registry had confirmed at a time.
func (l *ledger) noteConfig(q question, confirmed time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.answered[q.namespace] = q.start
	if key, certain := l.proofFor(q); certain && confirmed.After(l.proofs[key]) {
		l.proofs[key] = confirmed
	}
}

func (l *ledger) notePush(repository, tag string, at time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pushes[repository+":"+tag] = at
}

// noteKill forgets what a killed daemon may not yet have written to its disk.
func (l *ledger) noteKill(at time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.DeleteFunc(l.proofs, func(_ proof, confirmed time.Time) bool { return confirmed.After(at.Add(-slack)) })
}

// isKnown reports whether the daemon must answer, whatever is down: it gave this login this config
// within the stale limit, and since then the tag has not moved, nor has the login been refused.
func (l *ledger) isKnown(q question) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	key, certain := l.proofFor(q)
	since := l.proofs[key].Add(-slack)
	if !certain || l.lacksSecret(q) || q.end.Sub(since) > maxStale || l.pushes[q.repository+":"+q.tag].After(since) {
		return false
	}
	return !slices.ContainsFunc(l.events[key.subject], func(e event) bool { return e.Refused && e.at.After(since) })
}

// lacksSecret reports whether the API server failed before a restarted daemon had read the caller's
// Secret. No Secret is kept on disk.
func (l *ledger) lacksSecret(q question) bool {
	return q.namespace != "" && l.clusterFailed(q) && len(l.restarts) > 0 && l.answered[q.namespace].Before(l.restarts[len(l.restarts)-1].until)
}

// proofFor is uncertain while the daemon may hold either of two versions of the namespace's Secret.
func (l *ledger) proofFor(q question) (key proof, certain bool) {
	secretAge := secretTTL
	if l.clusterFailed(q) {
		secretAge = maxStale
	}
	users := l.usersOf(q, secretAge)
	if len(users) != 1 {
		return proof{}, false
	}
	return proof{subject{users[0], q.repository}, q.tag}, true
}
