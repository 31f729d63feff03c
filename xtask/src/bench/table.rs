//! Results as a Markdown table, each row printed as soon as it is known.

use super::chart::Bar;
use super::measure::Figure;

#[derive(Clone, Copy)]
pub enum Target {
    None,
    /// Of the ratio to the peer.
    AtMost(f64),
    AtLeast(f64),
    /// Of our own figure.
    Under(f64),
}

pub struct Table {
    pub bars: Vec<Bar>,
}

/// Several cases may share a row. It meets its target if they all do.
pub struct Row<'a> {
    table: &'a mut Table,
    what: String,
    ours: Vec<Figure>,
    peer: String,
    theirs: Vec<Figure>,
    headline: Option<String>,
}

impl Table {
    pub fn start(title: &str) -> Self {
        println!("\n## {title}\n\n| what | rolewall | against | ratio | target |\n|---|---|---|---|---|");
        Self { bars: Vec::new() }
    }

    #[must_use]
    pub fn row(&mut self, what: &str, ours: impl IntoIterator<Item = Figure>) -> Row<'_> {
        let (what, ours) = (what.into(), ours.into_iter().collect());
        Row { table: self, what, ours, peer: String::new(), theirs: Vec::new(), headline: None }
    }
}

impl Row<'_> {
    #[must_use]
    pub fn against(self, peer: &str, theirs: impl IntoIterator<Item = Figure>) -> Self {
        Self { peer: peer.into(), theirs: theirs.into_iter().collect(), ..self }
    }

    /// The chart gets its highest ratio.
    #[must_use]
    pub fn headline(self, label: Option<String>) -> Self {
        Self { headline: label, ..self }
    }

    pub fn print(self, target: Target) {
        let pairs =
            || self.ours.iter().zip(&self.theirs).map(|(ours, theirs)| (ours.median(), theirs.median()));
        // Noise can put a peer at or below its floor.
        let ratios = || pairs().map(|(ours, theirs)| (theirs > 0.0).then(|| ours / theirs));
        let marked = |sign: &str, limit: f64, is_met: bool| {
            format!(
                "{sign} {}: {}",
                (limit * 100.0).round() / 100.0,
                if is_met { "met" } else { "**missed**" }
            )
        };
        let verdict = match target {
            Target::None => String::new(),
            Target::AtMost(limit) => marked("≤", limit, pairs().all(|(ours, theirs)| ours <= limit * theirs)),
            Target::AtLeast(limit) => {
                marked("≥", limit, pairs().all(|(ours, theirs)| ours >= limit * theirs))
            }
            Target::Under(limit) => marked("<", limit, self.ours.iter().all(|ours| ours.median() < limit)),
        };
        let cells = [
            self.what.clone(),
            slashed(&self.ours),
            format!("{} {}", self.peer, slashed(&self.theirs)),
            slashed(ratios().map(|ratio| ratio.map_or("none".into(), |ratio| format!("{ratio:.2}")))),
            verdict,
        ];
        println!("| {} |", cells.each_ref().map(|cell| cell.trim()).join(" | "));
        if let Some(label) = self.headline.clone() {
            let bar = ratios().flatten().reduce(f64::max).map(|ratio| Bar { label, ratio });
            self.table.bars.extend(bar);
        }
    }
}

fn slashed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" / ")
}
