//! What the checks found, and how it is printed.

use crate::cli::{Error, output};

/// What one check came to.
pub enum Finding {
    Sound(String),
    /// It could not be checked, for this reason.
    Skipped(String),
    Fault {
        what: String,
        mend: String,
    },
}

impl Finding {
    pub fn fault(what: impl Into<String>, mend: impl Into<String>) -> Self {
        Self::Fault { what: what.into(), mend: mend.into() }
    }
}

/// Prints findings as they come, and remembers whether one was a fault.
#[derive(Default)]
pub struct Printout {
    /// The API server's errors quote a webhook's path, so these are masked in every line.
    pub tokens: Vec<String>,
    pub has_fault: bool,
    pub has_gap: bool,
}

impl Printout {
    pub fn add(&mut self, check: &str, finding: Finding) -> Result<(), Error> {
        match finding {
            Finding::Sound(what) => self.line("ok", check, &what),
            Finding::Skipped(why) => {
                self.has_gap = true;
                self.line("skipped", check, &why)
            }
            Finding::Fault { what, mend } => {
                self.has_fault = true;
                self.line("FAULT", check, &what)?;
                self.line("", "mend", &mend)
            }
        }
    }

    fn line(&self, verdict: &str, check: &str, text: &str) -> Result<(), Error> {
        let mask = |text: String, token: &String| text.replace(token, "TOKEN");
        let text = self.tokens.iter().fold(text.to_owned(), mask);
        output::line(&format!("{verdict:<9}{check:<14}{text}"))
    }
}
