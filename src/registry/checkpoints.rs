//! What one reading of a blob found at each piece, so that a second can be checked as it goes.

use std::collections::VecDeque;

use aws_lc_rs::digest::Context;

use crate::sync::budget::{Exhausted, Reservation};

/// The start of a hash. That is enough, since whoever would make it fit a page must know the page.
type Checkpoint = [u8; 8];

/// The hash of a blob so far, after each of its pieces.
pub struct Checkpoints {
    all: VecDeque<Checkpoint>,
    memory: Reservation,
}

impl Checkpoints {
    pub fn new(memory: Reservation) -> Self {
        Self { all: VecDeque::new(), memory }
    }

    pub fn push(&mut self, hash: &Context) -> Result<(), Exhausted> {
        // The list grows by doubling.
        self.memory.try_grow(2 * size_of::<Checkpoint>())?;
        self.all.extend(checkpoint(hash));
        Ok(())
    }

    /// Uses up the earliest.
    pub fn next_is(&mut self, hash: &Context) -> bool {
        self.all.pop_front().is_some_and(|next| Some(next) == checkpoint(hash))
    }
}

fn checkpoint(hash: &Context) -> Option<Checkpoint> {
    hash.clone().finish().as_ref().first_chunk().copied()
}
