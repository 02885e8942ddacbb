//! Warming alone, in the model's world.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::sleep;

use super::{
    catalog::{REPOSITORIES, TAGS},
    daemon,
    ledger::Subject,
    settings::TTL,
    world::World,
};

#[tokio::test(start_paused = true)]
async fn a_bound_image_is_renewed_before_it_lapses_until_its_workload_goes() {
    let (world, repository) = (Arc::new(Mutex::new(World::new(1))), REPOSITORIES[0]);
    let deploy =
        |deletes| world.lock().cluster.deploy("red", (repository, TAGS[0], vec![]), deletes);
    let proofs = || {
        Vec::from_iter(
            world.lock().ledger.successes[&(repository, Subject::manifest(TAGS[0]))]
                .iter()
                .map(|one| one.at),
        )
    };
    world.lock().catalog.push(repository, TAGS[0]);
    world.lock().registries.readers.insert((repository.0, repository, None));
    deploy(false);
    let _daemon = daemon::start(&world, 0);
    sleep(TTL * 10).await;
    deploy(true);
    sleep(TTL / 10).await;
    let renewals = proofs();
    assert!(renewals.len() > 10);
    assert!(renewals.windows(2).all(|pair| (TTL / 2..TTL).contains(&(pair[1] - pair[0]))));
    sleep(TTL * 10).await;
    assert_eq!(proofs(), renewals);
}
