use std::sync::atomic::{AtomicU64, Ordering};

use futures::FutureExt;
use tokio::time::Instant;

use super::{
    grace::{CALLER_GRACE, STRANGER_GRACE},
    table::CONNECTION_BYTES,
    *,
};
use crate::sync::budget::Tenant;

const UNPROVEN: usize = (8 << 20) / CONNECTION_BYTES;
/// Far less than any grace.
const INSTANT: Duration = Duration::from_millis(200);

fn connections() -> Arc<Connections> {
    Connections::new(Budget::measured_by(Some(256 << 20), || None))
}

fn is_evicted(peer: &Peer) -> bool {
    peer.evicted().now_or_never().is_some()
}

fn request(peer: &Peer) -> Arrival {
    peer.arrive(&http::Request::new(()))
}

async fn connect(connections: &Connections, host: u8) -> Peer {
    connections.admit(Port::Http, Some([10, 0, 0, host].into())).await
}

async fn connect_as(connections: &Connections, caller: &str) -> Peer {
    let peer = connect(connections, 1).await;
    request(&peer).prove(Tenant::of(caller));
    peer
}

/// Connects `count` times, keeps each connection until it is evicted, and says how long that took.
async fn flood(connections: &Connections, port: Port, count: usize, send: fn(&Peer)) -> Duration {
    let began = Instant::now();
    for _ in 0..count {
        let peer = connections.admit(port, Some([10, 0, 0, 9].into())).await;
        send(&peer);
        tokio::spawn(async move { peer.evicted().await });
        tokio::time::advance(Duration::from_micros(10)).await;
    }
    began.elapsed()
}

/// How many of a burst's connections are evicted, if each makes its call after `delay`.
async fn lost_of_burst(connections: &Connections, count: usize, delay: Duration) -> usize {
    let mut callers = Vec::new();
    for _ in 0..count {
        let peer = connect(connections, 1).await;
        callers.push(tokio::spawn(async move {
            timeout(delay, peer.evicted()).await.err()?;
            request(&peer).prove(Tenant::of("caller"));
            Some(peer)
        }));
    }
    let callers = futures::future::join_all(callers).await;
    callers.into_iter().map(Result::unwrap).filter(Option::is_none).count()
}

#[tokio::test(start_paused = true)]
async fn a_flood_evicts_its_own_oldest_and_waits_only_once() {
    let connections = connections();
    let caller = connect_as(&connections, "caller").await;
    let elsewhere = connect(&connections, 2).await;
    let oldest = connect(&connections, 9).await;
    let oldest = tokio::spawn(async move { oldest.evicted().await });
    let took = flood(&connections, Port::Http, 5 * UNPROVEN, |_| {}).await;

    assert!(oldest.is_finished() && !is_evicted(&caller) && !is_evicted(&elsewhere));
    let (unproven, proven) = connections.table.counts();
    assert!((UNPROVEN - 16..=UNPROVEN).contains(&unproven) && proven == 1, "{unproven}");
    assert!((STRANGER_GRACE..STRANGER_GRACE + INSTANT).contains(&took), "{took:?}");
    assert!(connections.admit(Port::Grpc, None).now_or_never().is_some());
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_for_connections_that_were_answered_nor_on_the_admin_port() {
    let connections = connections();
    let newcomer = connect(&connections, 9).await;
    assert!(
        flood(&connections, Port::Http, 5 * UNPROVEN, |peer| _ = request(peer)).await < INSTANT
    );
    assert!(!is_evicted(&newcomer));
    assert!(flood(&connections, Port::Admin, 5 * UNPROVEN, |_| {}).await < INSTANT);
}

#[tokio::test(start_paused = true)]
async fn a_flood_gains_no_time_by_hanging_up_first_or_from_the_calls_of_others() {
    let connections = connections();
    let began = Instant::now();
    for n in 0..20 * UNPROVEN {
        let peer = connect(&connections, 9).await;
        tokio::spawn(async move { timeout(STRANGER_GRACE / 4, peer.evicted()).await });
        if n % 20 == 0 {
            connect_as(&connections, "caller").await;
        }
    }
    assert!(began.elapsed() < STRANGER_GRACE + INSTANT, "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_callers_waits_its_turn_and_loses_no_connection() {
    assert_eq!(lost_of_burst(&connections(), 5 * UNPROVEN, STRANGER_GRACE - INSTANT).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_callers_address_may_be_slower_and_its_grace_returns_after_a_flood() {
    let connections = connections();
    let delay = CALLER_GRACE - INSTANT;
    assert!(lost_of_burst(&connections, 300, delay).await > 0);
    sleep(Duration::from_secs(60)).await;
    let _caller = connect_as(&connections, "caller").await;
    assert_eq!(lost_of_burst(&connections, 300, delay).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_heavy_stranger_gives_way_before_an_older_light_one_and_lets_go_before_more_is_read() {
    let connections = connections();
    let light = connect(&connections, 1).await;
    let heavy = connect(&connections, 1).await;
    sleep(Duration::from_millis(1)).await;
    let upload = request(&heavy);
    upload.hold(16 << 20);
    assert!(is_evicted(&heavy) && !is_evicted(&light));
    assert_eq!(light.bytes_at_a_time(), 0);
    drop((heavy, upload));
    assert!(light.bytes_at_a_time() > 0);
    assert_eq!(connections.table.bytes(), CONNECTION_BYTES);
}

#[tokio::test(start_paused = true)]
async fn as_the_cache_grows_the_caller_with_most_connections_loses_its_idle_ones() {
    let connections = connections();
    let modest = connect_as(&connections, "modest").await;
    let busy = connect_as(&connections, "greedy").await;
    let _call = request(&busy);
    let mut idle = Vec::new();
    for _ in 0..2000 {
        idle.push(connect_as(&connections, "greedy").await);
    }
    assert!(!idle.iter().any(is_evicted));

    connections.budget.set_long_lived("cache", 140 << 20);
    tokio::spawn(connections.clone().keep_up());
    sleep(2 * UPKEEP_INTERVAL).await;
    idle.retain(|peer| !is_evicted(peer));
    assert!((900..1000).contains(&idle.len()), "{}", idle.len());
    assert!(!is_evicted(&modest) && !is_evicted(&busy));
}

#[tokio::test(start_paused = true)]
async fn at_the_memory_limit_the_caller_with_most_connections_loses_some() {
    static RESIDENT: AtomicU64 = AtomicU64::new(0);
    let resident = || Some(RESIDENT.load(Ordering::Relaxed));
    let connections = Connections::new(Budget::measured_by(Some(256 << 20), resident));
    let modest = connect_as(&connections, "modest").await;
    let mut many = Vec::new();
    for _ in 0..1000 {
        many.push(connect_as(&connections, "greedy").await);
    }

    RESIDENT.store(252 << 20, Ordering::Relaxed);
    tokio::spawn(connections.clone().keep_up());
    sleep(UPKEEP_INTERVAL * 3 / 2).await;
    let closed = many.iter().filter(|peer| is_evicted(peer)).count();
    assert_eq!(closed, (4_usize << 20).div_ceil(CONNECTION_BYTES));
    assert!(!is_evicted(&modest));
}

#[tokio::test(start_paused = true)]
async fn as_memory_fills_a_flood_gets_less_of_it_but_no_waiting_connection_is_closed() {
    static RESIDENT: AtomicU64 = AtomicU64::new(0);
    let resident = || Some(RESIDENT.load(Ordering::Relaxed));
    let connections = Connections::new(Budget::measured_by(Some(256 << 20), resident));
    tokio::spawn(connections.clone().keep_up());
    let mut burst = Vec::new();
    for _ in 0..UNPROVEN {
        burst.push(connect(&connections, 1).await);
    }

    RESIDENT.store(250 << 20, Ordering::Relaxed);
    sleep(2 * UPKEEP_INTERVAL).await;
    let calls = Vec::from_iter(burst.iter().map(request));
    assert!(!burst.iter().any(is_evicted));

    drop((calls, burst));
    sleep(2 * UPKEEP_INTERVAL).await;
    flood(&connections, Port::Http, UNPROVEN, |_| {}).await;
    assert!(connections.table.bytes() <= 2 << 20, "{}", connections.table.bytes());
}
