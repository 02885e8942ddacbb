//! Whom a look-up has waited for, so that a late one names the party that was slow.

use std::time::Duration;

use tokio::time::Instant;

/// Someone whom a miss may wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Party {
    #[default]
    Registry,
    /// The daemon's own queue of fetches.
    Queue,
    /// The disk cache or Valkey.
    Tier,
    /// The API server, or the daemon's own queue of reads from it.
    Secrets,
    /// Whatever the call did before this miss.
    Earlier,
}

const PARTIES: [Party; 5] =
    [Party::Earlier, Party::Secrets, Party::Tier, Party::Queue, Party::Registry];

/// The time of one look-up, by party. It waits for one at a time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits {
    ended: [Duration; PARTIES.len()],
    current: Option<(Party, Instant)>,
}

impl Waits {
    pub fn since(asked_at: Instant) -> Self {
        Self { current: Some((Party::Earlier, asked_at)), ..Self::default() }
    }

    /// Counts the time from now on against `party`, and gives the one before it.
    pub fn switch_to(&mut self, party: Party) -> Party {
        let Some((last, since)) = self.current.replace((party, Instant::now())) else {
            return Party::default();
        };
        self.ended[last as usize] += since.elapsed();
        last
    }

    pub fn time_of(&self, party: Party) -> Duration {
        match self.current {
            Some((current, since)) if current == party => {
                self.ended[party as usize] + since.elapsed()
            }
            _ => self.ended[party as usize],
        }
    }

    pub fn slowest(&self) -> Party {
        PARTIES.into_iter().max_by_key(|party| self.time_of(*party)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_slowest_party_need_not_be_the_last() {
        let mut waits = Waits::since(Instant::now());
        for (party, millis) in [(Party::Queue, 3), (Party::Registry, 2), (Party::Queue, 3)] {
            waits.switch_to(party);
            advance(Duration::from_millis(millis)).await;
        }
        assert_eq!(waits.switch_to(Party::Registry), Party::Queue);
        advance(Duration::from_millis(3)).await;
        assert_eq!(waits.slowest(), Party::Queue);
        advance(Duration::from_millis(2)).await;
        assert_eq!(waits.slowest(), Party::Registry);
    }
}
