//! Writing facts on a pod, and proving later in the same request that the daemon wrote them.
//!
//! A seal is two HMACs. The first covers the facts, and the images that they describe. The second
//! covers all that decides whose credentials read which images. It lets a webhook with no token
//! judge a pod, since only a caller with the token can have had that very pod sealed.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use aws_lc_rs::{constant_time::verify_slices_are_equal, hmac};

use super::{
    Change,
    carrier::{Carrier, has_dropped_edits},
    facts::{Facts, entry_name},
    patch::{Operation, path},
};
use crate::{
    image::{
        Fact, Failure, Reason,
        pod::{Pod, PodImage, Role},
    },
    support::{Key, Moment},
};

/// Twice the time that the API server gives a request, either way, since replicas' clocks differ.
const LIFETIME: Duration = Duration::from_secs(120);
const TAG_BYTES: usize = 16;
/// A pod is sealed under each key, since the replica that checks may have read only one of them.
const MAX_KEYS: usize = 4;

/// The keys that seal, and the time. Without keys, facts are written unsealed.
pub struct Sealer {
    pub keys: Vec<hmac::Key>,
    now: SystemTime,
}

/// What the seal on a pod proves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sealed {
    /// It carries facts that the daemon did not write for these images, or not just now.
    Broken,
    /// It carries no facts.
    Not,
    /// Its facts hold, but it has changed in another way since, such as by one more container.
    Facts,
    Pod,
    /// It brings no image that admission has a say in, and no facts.
    Unneeded,
}

/// A pod as it is sealed or checked.
struct Sealable<'a> {
    change: &'a Change<'a>,
    carrier: Carrier,
    pod: Pod,
    /// What is still to be applied to `pod`.
    patch: &'a [Operation],
}

/// Takes off the facts that a request brings along. A pod keeps its own while its images stay.
/// The result tells nothing that the request does not, so anybody may ask for it.
pub fn reset(change: &Change) -> Result<Vec<Operation>, Failure> {
    let carrier = Carrier::of(change)?;
    let none = Facts::default();
    let kept = if change.keeps_images()? { carrier.annotated_before() } else { none.clone() };
    Ok(carrier.annotate(&kept).into_iter().chain(carrier.set_variables(&none)).collect())
}

impl Sealer {
    pub fn new(keys: Vec<hmac::Key>) -> Self {
        Self { keys, now: Moment::now().wall }
    }

    /// What to add to `patch` so that the pod carries `facts`, which are those of its new images.
    pub fn stamp(
        &self,
        change: &Change,
        patch: &[Operation],
        mut facts: Facts,
    ) -> Result<Vec<Operation>, Failure> {
        if change.head()?.is_mirror_pod(change.user) {
            return Ok(Vec::new());
        }
        let sealable = Sealable::of(change, patch)?;
        let carrier = &sealable.carrier;
        if carrier.adds_ephemeral_container() {
            let facts = if has_dropped_edits(change)? { Facts::default() } else { facts };
            return Ok(carrier.set_variables(&self.seal(&sealable, facts)));
        }
        if let Some(old) = change.old {
            let before = carrier.annotated_before();
            let Some(changed) = sealable.changed_since(&Pod::parse(old)?) else {
                return Ok(carrier.annotate(&before));
            };
            for (fact, name, value) in
                before.entries().filter(|(_, name, _)| !changed.contains(*name))
            {
                facts.add_entry(fact, name, value);
            }
        }
        Ok(carrier.annotate(&self.seal(&sealable, facts)))
    }

    /// For a pod that every mutating webhook has had its turn with.
    pub fn check(&self, change: &Change) -> Result<Sealed, Failure> {
        if change.keeps_images()? {
            let carrier = Carrier::of(change)?;
            let facts = carrier.annotated();
            let is_untouched = facts.is_empty() || facts == carrier.annotated_before();
            return Ok(if is_untouched { Sealed::Unneeded } else { Sealed::Broken });
        }
        let sealable = Sealable::of(change, &[])?;
        let copies = sealable.carrier.carried();
        if change.head()?.is_mirror_pod(change.user) && copies.iter().all(Facts::is_empty) {
            return Ok(Sealed::Unneeded);
        }
        Ok(copies.iter().map(|facts| self.verify(&sealable, facts)).min().unwrap_or(Sealed::Not))
    }

    fn seal(&self, sealable: &Sealable, mut facts: Facts) -> Facts {
        facts.set_admitted(self.now);
        if !self.keys.is_empty() {
            let [of_facts, of_pod] = sealable.digests(&facts);
            let pair = |key| format!("{}.{}", tag(key, &of_facts), tag(key, &of_pod));
            let pairs: Vec<_> = self.keys.iter().take(MAX_KEYS).map(pair).collect();
            facts.set(Fact::Seal, pairs.join(" "));
        }
        facts
    }

    fn verify(&self, sealable: &Sealable, facts: &Facts) -> Sealed {
        if facts.is_empty() {
            return Sealed::Not;
        }
        let distance =
            |time| self.now.duration_since(time).unwrap_or_else(|ahead| ahead.duration());
        let is_recent = facts.admitted().is_some_and(|time| distance(time) <= LIFETIME);
        let seal = facts.get(Fact::Seal).unwrap_or_default();
        let is_signed = |digest: &Key| {
            self.keys.iter().any(|key| {
                let expected = tag(key, digest);
                let mut tags = seal.split([' ', '.']).take(2 * MAX_KEYS);
                tags.any(|it| verify_slices_are_equal(it.as_bytes(), expected.as_bytes()).is_ok())
            })
        };
        let [of_facts, of_pod] = sealable.digests(facts);
        if !is_recent || !is_signed(&of_facts) {
            Sealed::Broken
        } else if is_signed(&of_pod) {
            Sealed::Pod
        } else {
            Sealed::Facts
        }
    }
}

impl Sealed {
    /// Why the pod is refused, if it is. It names nothing but what the request holds.
    pub fn refusal(self, must_be_sealed: bool) -> Option<Failure> {
        let why = match self {
            Self::Broken => {
                "its imgmeta/ annotations are not those that the daemon wrote for these images; \
                 a later mutating webhook may have changed one or the other, or the API server may \
                 have dropped an image volume because its feature gate ImageVolume is off"
            }
            Self::Not if must_be_sealed => {
                "imgmeta's mutating webhook did not answer for it, so it cannot be judged; \
                 try again, and run `imgmeta doctor` if this lasts"
            }
            Self::Facts if must_be_sealed => {
                "its images or pull secrets changed after imgmeta's mutating webhook last saw it"
            }
            _ => return None,
        };
        Some(Reason::CallerUnknown.because(why))
    }
}

impl<'a> Sealable<'a> {
    fn of(change: &'a Change<'a>, patch: &'a [Operation]) -> Result<Self, Failure> {
        Ok(Self { change, pod: Pod::parse(change.object)?, carrier: Carrier::of(change)?, patch })
    }

    /// What `image` will be once the patch has pinned it.
    fn reference<'s>(&'s self, image: &PodImage<'s>) -> &'s str {
        let path = path(image);
        self.patch
            .iter()
            .rev()
            .find_map(|operation| operation.text_at(&path))
            .unwrap_or(image.image)
    }

    /// The entry names of the images that an update changes. `None` if there is none.
    fn changed_since(&self, old: &Pod) -> Option<HashSet<String>> {
        let before: HashSet<_> = old.spec.images().map(|it| (it.role, it.name, it.image)).collect();
        let is_changed = |it: &PodImage| !before.contains(&(it.role, it.name, self.reference(it)));
        let images = self.pod.spec.images().filter(|it| it.role != Role::Ephemeral);
        let changed: HashSet<_> =
            images.filter(|it| is_changed(it)).map(|it| entry_name(&it)).collect();
        if changed.is_empty() { None } else { Some(changed) }
    }

    /// What the two HMACs are taken over.
    fn digests(&self, facts: &Facts) -> [Key; 2] {
        let (change, spec) = (self.change, &self.pod.spec);
        let described: HashSet<_> = facts.entries().map(|(_, name, _)| name).collect();
        let mut all_images = Vec::new();
        let mut described_images = Vec::new();
        for image in spec.images() {
            let name = entry_name(&image);
            let user = image.run_as_user.map(|id| id.to_string()).unwrap_or_default();
            let key = digest([&name, self.reference(&image), &user]);
            all_images.push(key.0);
            if described.contains(name.as_str()) {
                described_images.push(key.0);
            }
        }
        // An injector may move containers about.
        all_images.sort_unstable();
        described_images.sort_unstable();

        let stated = facts.iter().filter(|(fact, _)| *fact != Fact::Seal);
        let of_facts = Key::of(&[
            b"imgmeta facts",
            change.namespace.as_bytes(),
            &digest(stated.flat_map(|(fact, value)| [fact.annotation(), value])).0,
            described_images.as_flattened(),
        ]);
        let of_pod = Key::of(&[
            b"imgmeta pod",
            &of_facts.0,
            all_images.as_flattened(),
            change.user.as_bytes(),
            &[u8::from(change.old.is_some()), u8::from(change.is_dry_run)],
            &digest(self.carrier.owners()).0,
            spec.service_account().as_bytes(),
            &digest(spec.pull_secrets().iter().map(String::as_str)).0,
        ]);
        [of_facts, of_pod]
    }
}

fn digest<'t>(texts: impl IntoIterator<Item = &'t str>) -> Key {
    Key::of(&Vec::from_iter(texts.into_iter().map(str::as_bytes)))
}

fn tag(key: &hmac::Key, digest: &Key) -> String {
    hex::encode(&hmac::sign(key, &digest.0).as_ref()[..TAG_BYTES])
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::admission::ObjectKind;

    fn sealer(tokens: &[&str]) -> Sealer {
        Sealer::new(
            tokens.iter().map(|it| hmac::Key::new(hmac::HMAC_SHA256, it.as_bytes())).collect(),
        )
    }

    fn pod() -> Value {
        json!({"kind": "Pod", "metadata": {}, "spec": {
            "imagePullSecrets": [{"name": "pull"}],
            "containers": [{"name": "app", "image": "app:1"}],
        }})
    }

    fn with_change<T>(pod: &Value, old: Option<&Value>, act: impl FnOnce(Change) -> T) -> T {
        let (object, old) = (pod.to_string(), old.map(Value::to_string));
        act(Change {
            namespace: "shop",
            user: "alice",
            kind: ObjectKind::Pod,
            is_dry_run: false,
            object: object.as_bytes(),
            old: old.as_deref().map(str::as_bytes),
        })
    }

    /// As `/mutate` leaves it, having found that `name` runs as 1000.
    fn stamped(sealer: &Sealer, mut pod: Value, old: Option<&Value>, name: &str) -> Value {
        let mut facts = Facts::default();
        facts.add_entry(Fact::Users, name, "1000");
        let patch = with_change(&pod, old, |change| sealer.stamp(&change, &[], facts)).unwrap();
        let patch: json_patch::Patch = serde_json::from_value(json!(patch)).unwrap();
        json_patch::patch(&mut pod, &patch).unwrap();
        pod
    }

    fn check(sealer: &Sealer, pod: &Value, old: Option<&Value>) -> Sealed {
        with_change(pod, old, |change| sealer.check(&change)).unwrap()
    }

    #[test]
    fn a_seal_covers_all_that_decides_what_is_read_and_as_whom() {
        let sealer = sealer(&["token"]);
        let sealed = stamped(&sealer, pod(), None, "app");
        assert_eq!(check(&sealer, &pod(), None), Sealed::Not);
        let app = json!({"name": "app", "image": "app:1"});
        for (section, field, value, expected) in [
            ("metadata", "labels", json!({"a": "b"}), Sealed::Pod),
            ("metadata", "ownerReferences", json!([{"uid": "1"}]), Sealed::Facts),
            ("spec", "serviceAccountName", json!("admin"), Sealed::Facts),
            ("spec", "imagePullSecrets", json!([{"name": "other"}]), Sealed::Facts),
            ("spec", "containers", json!([{"name": "proxy", "image": "p"}, app]), Sealed::Facts),
            ("spec", "containers", json!([{"name": "app", "image": "app:2"}]), Sealed::Broken),
            ("spec", "securityContext", json!({"runAsUser": 0}), Sealed::Broken),
        ] {
            let mut edited = sealed.clone();
            edited[section][field] = value;
            assert_eq!(check(&sealer, &edited, None), expected, "{field}");
        }
        for fact in Fact::ALL {
            let mut edited = sealed.clone();
            edited["metadata"]["annotations"][fact.annotation()] = json!("app=1");
            assert_eq!(check(&sealer, &edited, None), Sealed::Broken, "{fact:?}");
        }
        with_change(&sealed, None, |change| {
            assert_eq!(sealer.check(&Change { namespace: "bank", ..change }), Ok(Sealed::Broken));
            assert_eq!(sealer.check(&Change { user: "bob", ..change }), Ok(Sealed::Facts));
        });
    }

    #[test]
    fn a_seal_holds_for_two_minutes_on_any_replica_that_shares_a_token() {
        let sealed = stamped(&sealer(&["new", "old"]), pod(), None, "app");
        let after = |seconds, tokens| {
            let mut sealer = sealer(tokens);
            sealer.now += Duration::from_secs(seconds);
            check(&sealer, &sealed, None)
        };
        assert_eq!([after(100, &["old"]), after(0, &["newer", "new"])], [Sealed::Pod; 2]);
        assert_eq!(
            [after(125, &["new"]), after(0, &["other"]), after(0, &[])],
            [Sealed::Broken; 3]
        );
    }

    #[test]
    fn an_ephemeral_container_gets_no_facts_from_edits_that_would_be_dropped() {
        let (sealer, old) = (sealer(&["token"]), pod());
        let mut debugged = pod();
        debugged["spec"]["ephemeralContainers"] = json!([{"name": "debug", "image": "tools:1"}]);
        let sealed = stamped(&sealer, debugged.clone(), Some(&old), "debug");
        assert_eq!(check(&sealer, &sealed, Some(&old)), Sealed::Pod);
        assert!(sealed.to_string().contains("debug=1000"));

        let mut doubled = sealed.clone();
        let env = doubled["spec"]["ephemeralContainers"][0]["env"].as_array_mut().unwrap();
        env.push(json!({"name": "imgmeta.users", "value": "debug=7"}));
        assert_eq!(check(&sealer, &doubled, Some(&old)), Sealed::Broken);

        debugged["spec"]["securityContext"] = json!({"runAsUser": 1000});
        assert!(
            !stamped(&sealer, debugged, Some(&old), "debug").to_string().contains("debug=1000")
        );
    }

    #[test]
    fn the_chart_guards_every_fact() {
        let conditions = include_str!("../../helm/imgmeta/templates/_conditions.tpl");
        let names = Fact::ALL.map(|fact| format!("{:?}", fact.annotation()));
        assert!(conditions.contains(&format!("[{}]", names.join(", "))));
    }
}
