//! A report as a few lines of text.

use super::{advice::Severity, model::Report};
use crate::cli::render::counted;

/// Longer lines are hard to read, however wide the terminal.
const MAX_WIDTH: usize = 120;
const LABEL_WIDTH: usize = 13;

/// Text that is wrapped to a width.
struct Paragraphs {
    lines: Vec<String>,
    width: usize,
}

pub fn lines(report: &Report, width: usize) -> Vec<String> {
    let mut text = Paragraphs { lines: Vec::new(), width: width.min(MAX_WIDTH) };
    let totals = &report.totals;
    let mut counts = vec![
        counted(totals.workloads, "workload"),
        counted(totals.images, "image"),
        counted(totals.secrets, "pull secret"),
    ];
    counts.extend(totals.digests_to_keep.map(|count| counted(count, "digest") + " to keep"));
    text.add("", &format!("{}: {}", report.title(), counts.join(", ")));

    if report.findings.is_empty() {
        text.heading("Nothing that was checked needs action.");
    }
    for findings in report.findings.chunk_by(|a, b| a.severity == b.severity) {
        let severity = findings[0].severity;
        text.heading(match severity {
            Severity::Urgent => "Mend now",
            Severity::Soon => "Mend soon",
            Severity::Suggested => "Worth doing",
        });
        for finding in findings {
            text.add("  ", &finding.title);
            if severity != Severity::Suggested {
                let names = Vec::from_iter(finding.examples.iter().map(|one| one.name.as_str()));
                let more = if finding.count > names.len() { "; ..." } else { "" };
                text.add("    ", &(names.join("; ") + more));
                text.add("    ", finding.mend);
            }
            text.lines.push(format!("    $ {}", finding.command));
        }
    }

    if totals.images > 0 {
        text.lines.push(String::new());
        for chart in &report.charts {
            let bars = chart.bars.iter().filter(|bar| bar.images > 0);
            let bars = Vec::from_iter(bars.map(|bar| format!("{}: {}", bar.label, bar.images)));
            text.add(&format!("{:<LABEL_WIDTH$}", chart.title), &bars.join("; "));
        }
    }
    if !report.unchecked.is_empty() {
        text.heading("Could not be checked");
    }
    for gap in &report.unchecked {
        let Some(first) = gap.examples.first() else { continue };
        let case = [first.name.as_str(), &first.detail].join(": ");
        let more =
            if gap.count > 1 { format!(" (and {} more)", gap.count - 1) } else { String::new() };
        text.add("  ", &format!("{}{more}", gap.title));
        text.add("    ", case.trim_start_matches(": "));
    }
    text.lines
}

impl Paragraphs {
    fn heading(&mut self, heading: &str) {
        self.lines.extend([String::new(), heading.to_owned()]);
    }

    /// Further lines are indented as far as `lead` reaches.
    fn add(&mut self, lead: &str, text: &str) {
        let mut line = lead.to_owned();
        for (position, word) in text.split(' ').enumerate() {
            if position > 0 && line.chars().count() + 1 + word.chars().count() > self.width {
                self.lines.push(std::mem::replace(&mut line, " ".repeat(lead.len())));
            } else if position > 0 {
                line.push(' ');
            }
            line.push_str(word);
        }
        self.lines.push(line);
    }
}
