use std::{cell::Cell, collections::BTreeMap};

use tokio::time::sleep_until;

use super::*;

const CONCURRENCY: usize = 96;
const SECOND: Duration = Duration::from_secs(1);
/// Six requests of 50 ms: a token, an index, and two manifests and configs.
const PULL: (Duration, Feedback) = (millis(300), served(millis(50)));

const NOT_ASKED: Feedback = Feedback { sample: None, pause: Duration::ZERO };

const fn feedback(sample: Sample) -> Feedback {
    Feedback { sample: Some(sample), pause: Duration::ZERO }
}

const fn served(latency: Duration) -> Feedback {
    feedback(Sample::Served(Some(latency)))
}

const fn throttled(pause: Duration) -> Feedback {
    Feedback { sample: Some(Sample::Throttled), pause }
}

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

struct Start {
    namespace: Arc<str>,
    item: u32,
    at: Duration,
    in_flight: usize,
    feedback: Feedback,
}

fn route(namespace: &str) -> Route {
    Route { registry: "registry".into(), namespace: namespace.into() }
}

fn fill(queue: &mut JobQueue<u32>, namespace: &str, class: Class, count: u32) {
    for item in 0..count {
        queue.push(&route(namespace), class, 0, item);
    }
}

fn backlog(rate: Option<u32>, namespaces: u32, each: u32) -> JobQueue<u32> {
    let mut queue = JobQueue::new(CONCURRENCY, rate);
    (0..namespaces).for_each(|n| fill(&mut queue, &n.to_string(), Class::Backlog, each));
    queue
}

/// Works until nothing is left, or stops for good after `limit`. `registry` gets each look-up's
/// namespace and how many are under way, and says how long it takes and how it ends.
async fn work(
    queue: &mut JobQueue<u32>,
    limit: Duration,
    registry: impl Fn(&str, usize) -> (Duration, Feedback),
) -> Vec<Start> {
    let (began, mut starts, mut running) = (Instant::now(), Vec::new(), BTreeMap::new());
    while began.elapsed() < limit {
        let retry_at = match queue.start(Instant::now()) {
            Ok((item, run)) => {
                let (namespace, in_flight) = (run.route.namespace.clone(), queue.running());
                let (took, feedback) = registry(&namespace, in_flight);
                running.insert((Instant::now() + took, starts.len()), (run, feedback));
                starts.push(Start { namespace, item, at: began.elapsed(), in_flight, feedback });
                continue;
            }
            Err(not_yet) => not_yet.retry_at,
        };
        let Some(next) = running.keys().map(|key| key.0).take(1).chain(retry_at).min() else {
            break;
        };
        sleep_until(next).await;
        while let Some(done) = running.first_entry().filter(|first| first.key().0 <= next) {
            let (run, feedback) = done.remove();
            queue.finish(&run, feedback);
        }
    }
    starts
}

fn last_of(starts: &[Start], namespace: &str, count: usize) -> Duration {
    let own = Vec::from_iter(starts.iter().filter(|start| *start.namespace == *namespace));
    assert_eq!(own.len(), count);
    own[count - 1].at
}

#[tokio::test(start_paused = true)]
async fn warming_starts_gently_and_passes_200_images_a_second() {
    for namespaces in [1, 8, 800] {
        let mut queue = backlog(None, namespaces, 8000 / namespaces);
        let starts = work(&mut queue, 60 * SECOND, |_, _| PULL).await;
        assert!(starts.iter().filter(|start| start.at < PULL.0).count() <= 4);
        assert!(starts[7999].at < 40 * SECOND, "{namespaces}: {:?}", starts[7999].at);
        assert!(starts.iter().all(|start| start.in_flight <= CONCURRENCY));
    }
    let starts = work(&mut backlog(Some(1000), 8, 200), 60 * SECOND, |_, _| PULL).await;
    assert!(starts[1599].at + PULL.0 < 8 * SECOND, "{:?}", starts[1599].at);
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_holds_however_prompt_the_registry() {
    let prompt = (millis(1), served(millis(1)));
    let starts = work(&mut backlog(Some(50), 4, 250), 60 * SECOND, |_, _| prompt).await;
    assert!(starts.windows(53).all(|run| run[52].at - run[0].at >= SECOND));
    assert!(starts[999].at < 21 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn what_a_tier_answers_is_not_paced() {
    let hit = (millis(4), NOT_ASKED);
    let mut queue = JobQueue::new(CONCURRENCY, Some(20));
    (0..1000).for_each(|n| fill(&mut queue, &n.to_string(), Class::Load, 30));
    let starts = work(&mut queue, 60 * SECOND, |_, _| hit).await;
    assert!(starts[29_999].at < 15 * SECOND, "{:?}", starts[29_999].at);
}

#[tokio::test(start_paused = true)]
async fn hits_among_the_misses_buy_no_way_round_the_rate_limit() {
    let count = Cell::new(0);
    let registry = |_: &str, _| match count.replace(count.get() + 1) % 40 {
        ..20 => (millis(1), NOT_ASKED),
        _ => PULL,
    };
    let starts = work(&mut backlog(Some(10), 4, 1000), 30 * SECOND, registry).await;
    let asked = starts.iter().filter(|start| start.feedback != NOT_ASKED).count();
    assert!((200..=301).contains(&asked), "{asked}");
}

#[tokio::test(start_paused = true)]
async fn no_kind_of_trouble_in_one_namespace_delays_another() {
    let slow = 4 * SECOND;
    let troubles = [
        (slow, feedback(Sample::Refused(Some(slow)))),
        (slow, served(slow)),
        (slow, feedback(Sample::Unavailable)),
        (millis(1), throttled(Duration::ZERO)),
    ];
    let classes = [Class::Renewal, Class::Changed, Class::Backlog];
    let head = (millis(50), served(millis(50)));
    for (trouble, class) in troubles.into_iter().flat_map(|one| classes.map(|class| (one, class))) {
        let mut queue = JobQueue::new(CONCURRENCY, Some(100));
        classes.into_iter().for_each(|class| fill(&mut queue, "noisy", class, 2000));
        let registry = |namespace: &str, _| if namespace == "noisy" { trouble } else { head };
        // What is under way at the end of this keeps its places for good.
        work(&mut queue, 30 * SECOND, registry).await;
        fill(&mut queue, "quiet", class, 150);
        let took = last_of(&work(&mut queue, 20 * SECOND, registry).await, "quiet", 150);
        let allowed = if class == Class::Renewal { millis(2500) } else { 10 * SECOND };
        assert!(took < allowed, "{trouble:?}, {class:?}: {took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_namespace_with_many_registries_leaves_room_for_another() {
    let mut queue = JobQueue::new(CONCURRENCY, None);
    for n in 0..1000 {
        let route = Route { registry: n.to_string().into(), namespace: "noisy".into() };
        queue.push(&route, Class::Changed, 0, n);
    }
    fill(&mut queue, "quiet", Class::Renewal, 100);
    let hangs = (3600 * SECOND, feedback(Sample::Unavailable));
    let registry = |namespace: &str, _| if namespace == "noisy" { hangs } else { PULL };
    let starts = work(&mut queue, 60 * SECOND, registry).await;
    assert!(last_of(&starts, "quiet", 100) < 3 * SECOND);
    assert!(starts.iter().all(|start| start.in_flight <= MAX_RUNNING));
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_is_seldom_met_and_its_pause_is_kept() {
    for namespaces in [1, 100] {
        let (began, used) = (Instant::now(), Cell::new((0, 0)));
        // 50 look-ups in each second.
        let registry = |_: &str, _| {
            let (second, (last, count)) = (began.elapsed().as_secs(), used.get());
            used.set((second, if second == last { count + 1 } else { 1 }));
            if used.get().1 > 50 { (millis(50), throttled(SECOND)) } else { PULL }
        };
        let starts =
            work(&mut backlog(None, namespaces, 10_000 / namespaces), 120 * SECOND, registry).await;
        let refused = Vec::from_iter(starts.iter().filter(|start| start.feedback != PULL.1));
        assert!(refused.len() * 20 < starts.len(), "{} of {}", refused.len(), starts.len());
        assert!(starts.len() > 120 * 20, "{}", starts.len());
        let (first, pause) = (refused[0], millis(52)..millis(1050));
        let is_in_pause = |start: &Start| pause.contains(&start.at.saturating_sub(first.at));
        assert!(!starts.iter().any(|one| one.namespace == first.namespace && is_in_pause(one)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_registry_that_slows_under_load_is_pressed_less() {
    for namespaces in [1, 100] {
        // It serves four requests at a time, and the rest queue.
        let registry = |_: &str, in_flight: usize| {
            let latency = millis(50) * in_flight.div_ceil(4) as u32;
            (latency, served(latency))
        };
        let starts =
            work(&mut backlog(None, namespaces, 10_000 / namespaces), 60 * SECOND, registry).await;
        let settled = starts.iter().filter(|start| start.at > 10 * SECOND);
        let most = settled.map(|start| start.in_flight).max().unwrap();
        assert!((4..=32).contains(&most), "{namespaces}: {most}");
    }
}

#[tokio::test(start_paused = true)]
async fn changes_go_first_and_then_the_backlog_by_rank() {
    let mut queue = JobQueue::new(1, None);
    for rank in [12, 10, 11] {
        queue.push(&route("team"), Class::Backlog, rank, rank);
    }
    let gone = queue.push(&route("team"), Class::Changed, 0, 99);
    fill(&mut queue, "team", Class::Changed, 3);
    queue.remove(&route("team"), gone);
    let starts = work(&mut queue, 60 * SECOND, |_, _| PULL).await;
    assert_eq!(Vec::from_iter(starts.iter().map(|start| start.item)), [2, 1, 0, 10, 11, 12]);
    queue.forget_idle(Instant::now());
    assert!(queue.registries.is_empty());
}

#[tokio::test(start_paused = true)]
async fn loads_do_not_wait_for_renewals() {
    let mut queue = JobQueue::new(CONCURRENCY, None);
    (0..200).for_each(|n| fill(&mut queue, &n.to_string(), Class::Renewal, 10));
    work(&mut queue, SECOND, |_, _| (3600 * SECOND, served(SECOND))).await;
    fill(&mut queue, "team", Class::Load, 160);
    let registry = |namespace: &str, _| match namespace {
        "team" => (millis(4), NOT_ASKED),
        _ => (3600 * SECOND, served(SECOND)),
    };
    assert!(last_of(&work(&mut queue, SECOND, registry).await, "team", 160) < millis(100));
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_one_namespace_lowered_does_not_hold_for_the_next() {
    let mut queue = JobQueue::new(CONCURRENCY, None);
    fill(&mut queue, "noisy", Class::Backlog, 50);
    work(&mut queue, 60 * SECOND, |_, _| (millis(1), throttled(Duration::ZERO))).await;
    fill(&mut queue, "quiet", Class::Backlog, 2000);
    let took = last_of(&work(&mut queue, 60 * SECOND, |_, _| PULL).await, "quiet", 2000);
    assert!(took < 12 * SECOND, "{took:?}");
}
