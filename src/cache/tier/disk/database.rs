//! The file, version 1: a redb database of two tables. Every function here blocks.

use std::{
    cmp::Reverse,
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::{Duration, SystemTime},
};

use redb::{Error, ReadableDatabase, ReadableTable, TableDefinition};

use crate::cache::tier::seal::time_of;

/// A later version takes another name, so that going back to this one finds nothing it misreads.
pub const FILE_NAME: &str = "cache-1.redb";
const VALUES: TableDefinition<&str, &[u8]> = TableDefinition::new("values");
/// When each value was last of use, in seconds since the Unix epoch, and the space that it takes.
const USES: TableDefinition<&str, (u64, u64)> = TableDefinition::new("uses");

const PAGE_CACHE_BYTES: usize = 4 << 20;
const PAGE_BYTES: u64 = 4096;
/// Larger values give way first, so that a few of them cannot push out thousands of images.
const LARGE_BYTES: u64 = 64 << 10;

/// One write to a key. `Touch` keeps the value, and restarts its retention.
pub enum Write {
    Put(Vec<u8>),
    Touch,
    Remove,
}

/// How much the database may hold, and for how long.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub size: u64,
    pub retention: Duration,
}

/// The open file of the disk cache. Its methods block.
pub struct Database {
    inner: redb::Database,
    bounds: Bounds,
}

impl Database {
    pub fn open(path: &Path, bounds: Bounds) -> Result<Self, Error> {
        let mut builder = redb::Database::builder();
        let inner = builder
            .set_cache_size(PAGE_CACHE_BYTES)
            .set_check_integrity_on_open(true)
            .create(path)?;
        // Not every volume has modes.
        _ = fs::set_permissions(path, fs::Permissions::from_mode(0o600));
        Ok(Self { inner, bounds })
    }

    /// `fits` is first told how much space the value takes, since looking at it loads all of it.
    pub fn get(
        &self,
        name: &str,
        fits: impl FnOnce(usize) -> bool,
    ) -> Result<Option<Vec<u8>>, Error> {
        let transaction = self.inner.begin_read()?;
        let space = transaction.open_table(USES)?.get(name)?.map(|used| used.value().1 as usize);
        if !space.is_some_and(fits) {
            return Ok(None);
        }
        Ok(transaction.open_table(VALUES)?.get(name)?.map(|value| value.value().to_vec()))
    }

    /// How long ago `name` was stored or touched.
    pub fn idle_time(&self, name: &str) -> Result<Option<Duration>, Error> {
        let table = self.inner.begin_read()?.open_table(USES)?;
        Ok(table.get(name)?.map(|used| Duration::from_secs(now().saturating_sub(used.value().0))))
    }

    /// Commits `changes` durably. `used` is the space that all values take, before and after.
    pub fn apply(&self, changes: Vec<(String, Write)>, mut used: u64) -> Result<u64, Error> {
        let transaction = self.inner.begin_write()?;
        {
            let (mut values, mut uses) =
                (transaction.open_table(VALUES)?, transaction.open_table(USES)?);
            for (name, change) in &changes {
                let name = name.as_str();
                let before = uses.get(name)?.map_or(0, |used| used.value().1);
                let after = match change {
                    Write::Put(value)
                        if is_overtaken(
                            values.get(name)?.as_ref().map(|held| held.value()),
                            value,
                        ) =>
                    {
                        continue;
                    }
                    Write::Put(value) => {
                        values.insert(name, &**value)?;
                        space_for(name, value)
                    }
                    Write::Touch => before,
                    Write::Remove => {
                        values.remove(name)?;
                        0
                    }
                };
                match after {
                    0 => drop(uses.remove(name)?),
                    _ => drop(uses.insert(name, (now(), after))?),
                }
                used = (used + after).saturating_sub(before);
            }
        }
        transaction.commit()?;
        if used > self.allowance() { self.sweep() } else { Ok(used) }
    }

    /// Drops what has expired, and more if space is short. Returns the space that the rest take.
    pub fn sweep(&self) -> Result<u64, Error> {
        let transaction = self.inner.begin_write()?;
        let mut used = 0;
        {
            let (mut values, mut uses) =
                (transaction.open_table(VALUES)?, transaction.open_table(USES)?);
            let expired_before = now().saturating_sub(self.bounds.retention.as_secs() * 2 + 1);
            let rank =
                |(at, space): (u64, u64)| (at < expired_before, space > LARGE_BYTES, Reverse(at));
            let mut ranked = Vec::new();
            for row in uses.iter()? {
                let row = row?.1.value();
                ranked.push((rank(row), row.1));
            }
            ranked.sort_unstable();
            let goal = self.allowance() - self.allowance() / 8;
            let first_to_go = ranked.into_iter().find(|((is_expired, ..), space)| {
                used += space;
                *is_expired || used > goal
            });
            if let Some((cut, _)) = first_to_go {
                // Of those that tie at the cut, keep as many as fit.
                used = 0;
                for row in uses.iter()? {
                    let row = row?.1.value();
                    used += if rank(row) < cut { row.1 } else { 0 };
                }
                let goes = |_: &str, row: (u64, u64)| {
                    let stays = rank(row) == cut && !cut.0 && used + row.1 <= goal;
                    used += if stays { row.1 } else { 0 };
                    rank(row) >= cut && !stays
                };
                for row in uses.extract_if(.., goes)? {
                    values.remove(row?.0.value())?;
                }
            }
        }
        transaction.commit()?;
        Ok(used)
    }

    /// The rest is for pages that are being rewritten, and for gaps between them.
    fn allowance(&self) -> u64 {
        self.bounds.size / 2
    }
}

/// A time in the future is a clock's fault, and must not keep a refusal out.
fn is_overtaken(held: Option<&[u8]>, value: &[u8]) -> bool {
    let held = held.and_then(time_of);
    held > time_of(value) && held.is_some_and(|micros| micros / 1_000_000 <= now())
}

/// redb gives a large value a power of two of pages.
fn space_for(name: &str, value: &[u8]) -> u64 {
    let bytes = (2 * name.len() + value.len()) as u64;
    if bytes > PAGE_BYTES / 2 { bytes.next_power_of_two() } else { bytes + bytes / 4 }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
