use futures::FutureExt;
use tokio::time::Instant;

use super::{table::CONNECTION_BYTES, *};
use crate::sync::budget::Tenant;

const UNPROVEN: usize = (8 << 20) / CONNECTION_BYTES;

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

/// Connects `count` times, and keeps each connection until it is evicted.
async fn flood(connections: &Connections, host: u8, count: usize) {
    for _ in 0..count {
        let peer = connect(connections, host).await;
        tokio::spawn(async move { peer.evicted().await });
        tokio::time::advance(Duration::from_micros(10)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_evicts_its_own_oldest_and_waits_only_once() {
    let connections = connections();
    let caller = connect_as(&connections, "caller").await;
    let elsewhere = connect(&connections, 2).await;
    let oldest = connect(&connections, 1).await;
    let oldest = tokio::spawn(async move { oldest.evicted().await });
    let began = Instant::now();
    flood(&connections, 1, 5 * UNPROVEN).await;

    assert!(oldest.is_finished() && !is_evicted(&caller) && !is_evicted(&elsewhere));
    let (unproven, proven) = connections.table.counts();
    assert!((UNPROVEN - 16..=UNPROVEN).contains(&unproven) && proven == 1, "{unproven}");
    assert!(began.elapsed() < Duration::from_millis(1500), "{:?}", began.elapsed());
    assert!(connections.admit(Port::Grpc, None).now_or_never().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_callers_waits_its_turn_and_loses_no_connection() {
    let connections = connections();
    let mut callers = Vec::new();
    for _ in 0..5 * UNPROVEN {
        let peer = connect(&connections, 1).await;
        callers.push(tokio::spawn(async move {
            sleep(Duration::from_millis(500)).await;
            request(&peer).prove(Tenant::of("caller"));
            peer
        }));
    }
    for caller in futures::future::join_all(callers).await {
        assert!(!is_evicted(&caller.unwrap()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_that_is_slow_to_start_loses_one_connection_and_not_all() {
    let connections = connections();
    let ready_at = Instant::now() + Duration::from_millis(1200);
    let mut callers = Vec::new();
    for _ in 0..2 * UNPROVEN {
        let peer = connect(&connections, 1).await;
        callers.push(tokio::spawn(async move {
            let is_lost = tokio::time::timeout_at(ready_at, peer.evicted()).await.is_ok();
            request(&peer).prove(Tenant::of("caller"));
            is_lost
        }));
    }
    let outcomes = futures::future::join_all(callers).await;
    assert_eq!(outcomes.into_iter().filter(|is_lost| *is_lost.as_ref().unwrap()).count(), 1);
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
