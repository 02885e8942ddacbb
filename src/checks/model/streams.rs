//! A stream of bindings while another tenant holds all the memory, in the model's world.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{
    catalog::{REPOSITORIES, TAGS},
    daemon,
    world::World,
};
use crate::{
    api::Caller,
    image::Reason,
    proto::{WatchBindingsRequest, watch_bindings_response::Event},
    sync::budget::Tenant,
};

#[tokio::test(start_paused = true)]
async fn a_stream_waits_out_a_shortage_of_memory_and_ends_only_in_one_that_lasts() {
    let world = Arc::new(Mutex::new(World::new(1)));
    let deploy = |namespace| {
        world.lock().cluster.deploy(namespace, (REPOSITORIES[0], TAGS[0], vec![]), false);
    };
    world.lock().catalog.push(REPOSITORIES[0], TAGS[0]);
    deploy("red");
    let daemon = daemon::start(&world, 0);
    let take_all_memory = || {
        let mut held = daemon.budget.account(Tenant::of("greedy"));
        held.record(usize::MAX / 4 * 3);
        held
    };
    let call = daemon.api.begin(Caller::local(&daemon.trust), None).await.unwrap();
    let stream = daemon.api.watch_bindings(&call, WatchBindingsRequest::default());
    let mut stream = stream.await.unwrap();

    let held = take_all_memory();
    assert!(timeout(Duration::from_secs(30), stream.next()).await.is_err());
    drop(held);
    for expected in [Event::Set, Event::Synced] {
        assert_eq!(stream.next().await.unwrap().unwrap().event(), expected);
    }

    let _held = take_all_memory();
    deploy("green");
    let messages: Vec<_> = stream.collect().await;
    assert_eq!(messages.last().unwrap().as_ref().unwrap_err().reason, Reason::Overloaded);
}
